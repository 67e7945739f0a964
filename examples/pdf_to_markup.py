"""Prints each page of a PDF or a TIFF as DocTags, the markup of granite-docling. It needs the `pdf` extra.

export-projector ibm-granite/granite-docling-258M --out docling
python examples/pdf_to_markup.py docling report.pdf --pages 1-3 > report.doctags
"""

import argparse
import sys

from visionbridge import Encoder
from visionbridge.integrations.transformers import chat, load_llm
from visionbridge.runtime import load_pages

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("bundle")
parser.add_argument("document")
parser.add_argument("--pages", help="such as 1-3,7; by default, all")
parser.add_argument("--max-tokens", type=int, help="the most embeddings for a page: fewer are quicker, and coarser")
parser.add_argument("--max-new-tokens", type=int, default=4096, help="the longest markup for a page")
arguments = parser.parse_args()

pages = load_pages(arguments.document, arguments.pages)  # A bad file raises here, before any model is loaded.
encoder = Encoder.load(arguments.bundle, cache_bytes=0)
llm = load_llm(encoder)
for page in pages:
    print(f"Page {page.info['page']}", file=sys.stderr)
    features = encoder.encode([page], on_device=True, max_tokens=arguments.max_tokens)
    chat(llm, encoder, "Convert this page to docling.", features, arguments.max_new_tokens, stream=True)
