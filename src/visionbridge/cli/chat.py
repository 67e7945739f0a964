from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from visionbridge.cli.options import (
    Adapter,
    Backend,
    BundlePath,
    Device,
    Dpi,
    End,
    Fps,
    Frames,
    Llm,
    MaxNewTokens,
    MaxTokens,
    Pages,
    Precision,
    Reduction,
    Start,
    Threads,
    TrustRemoteCode,
    frames_of,
)
from visionbridge.defaults import MAX_NEW_TOKENS
from visionbridge.environment import require
from visionbridge.errors import ContextError
from visionbridge.progress import showing, task

if TYPE_CHECKING:
    from visionbridge.runtime import Encoder
    from visionbridge.runtime.media.pages import Page
    from visionbridge.runtime.requests import Options


def chat(
    bundle: BundlePath,
    images: Annotated[list[Path], Argument(metavar="FILE...", help="The images, videos and PDFs to ask about.")],
    prompt: Annotated[str, Option(metavar="TEXT", help="The question.")],
    llm: Llm = None,
    adapter: Adapter = None,
    max_new_tokens: MaxNewTokens = MAX_NEW_TOKENS,
    max_tokens: MaxTokens = None,
    reduction: Reduction = "resize",
    fps: Fps = None,
    frames: Frames = None,
    start: Start = None,
    end: End = None,
    pages: Pages = None,
    dpi: Dpi = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    device: Device = 0,
    threads: Threads = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Stream the language model's greedy answer to a question about images, videos or documents.

    \b
    Example:
      visionbridge chat smolvlm photo.jpg --prompt "What does the sign say?"
      visionbridge chat smolvlm report.pdf --pages 2-3 --prompt "What is the total?"
    """
    from visionbridge.integrations.generation import LanguageModel, greedy_text, load_language_model
    from visionbridge.runtime import Encoder
    from visionbridge.runtime.backends.choice import parse_choice
    from visionbridge.runtime.media.documents import pages_of
    from visionbridge.runtime.media.page_choice import PageChoice
    from visionbridge.runtime.media.video.clips import with_frames
    from visionbridge.runtime.prompting.messages import one_turn
    from visionbridge.runtime.requests import parse_reduction

    def load_model() -> LanguageModel:
        with task("Loading the language model"):
            return load_language_model(encoder, llm, adapter=adapter, trust_remote_code=trust_remote_code)

    chosen, choice = frames_of(fps, frames, start, end), PageChoice.parse(pages, dpi)
    documents = [pages_of(path, str(path), choice) or [] for path in images]
    choice.require_document(any(documents))
    inputs = [one for path, own in zip(images, documents, strict=True) for one in own or [with_frames(path, chosen)]]
    if not str(llm).lower().endswith(".gguf"):
        require("chat", "export")
    with showing():
        encoder = Encoder.load(bundle, *parse_choice(backend, precision), device)
        model, how = None, parse_reduction(reduction)
        if any(len(own) > 1 for own in documents):  # A long document could take an hour to encode, and then not fit.
            options, model = encoder.options(max_tokens, how, prompt, accompanied=True), load_model()
            _check_room(encoder, [page for own in documents for page in own], options, model.context)
        with task("Encoding"):
            ids, features = encoder.encode_messages(
                one_turn(prompt, inputs), True, max_tokens=max_tokens, reduction=how
            )
        model = model or load_model()
    greedy_text(model, encoder, ids, features, max_new_tokens, stream=True)


def _check_room(encoder: "Encoder", pages: "list[Page]", options: "Options", context: int | None) -> None:
    tokens = sum(options.count(encoder.manifest, *page.size) for page in pages)
    if context is not None and tokens >= context and encoder.text.layout.place != "cross_attention":
        raise ContextError(
            f"The {len(pages)} pages have {tokens} tokens, and the LLM's context is {context}. Choose fewer with "
            "--pages, or lower --max-tokens."
        )
