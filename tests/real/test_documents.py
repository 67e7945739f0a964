"""The example that turns a PDF into markup, with granite-docling's real weights."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from documents import page, pdf

from visionbridge.export import export_model

pytestmark = pytest.mark.real
EXAMPLE = Path(__file__).parents[2] / "examples/pdf_to_markup.py"


def test_the_example_writes_the_chosen_page_as_markup(tmp_path):
    title, line = "Quarterly sales report", "Sales rose in every region, and most of all in the north."
    text = f"BT /Helv 20 Tf 30 150 Td ({title}) Tj /Helv 12 Tf 0 -40 Td ({line}) Tj ET"
    (tmp_path / "a.pdf").write_bytes(pdf(page("BT /Helv 20 Tf 9 30 Td (Cover) Tj ET"), page(text, box="0 0 420 200")))
    export_model("ibm-granite/granite-docling-258M", tmp_path / "b", precision="fp32", engine=False)
    options = "--pages", "2", "--max-tokens", "192", "--max-new-tokens", "80"
    markup = subprocess.check_output([sys.executable, EXAMPLE, "b", "a.pdf", *options], cwd=tmp_path, text=True)
    assert re.fullmatch(rf"\s*<doctag>.*{title}</\w+>.*{line}</text>\s*</doctag>\n", markup, re.DOTALL), markup
    print(markup)
