from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from visionbridge.cli.options import (
    Adapter,
    Backend,
    BundlePath,
    Device,
    Llm,
    MaxNewTokens,
    MaxTokens,
    Precision,
    Reduction,
    Threads,
    TrustRemoteCode,
)
from visionbridge.defaults import MAX_NEW_TOKENS
from visionbridge.environment import require
from visionbridge.progress import showing, task


def chat(
    bundle: BundlePath,
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="The images to ask about.")],
    prompt: Annotated[str, Option(metavar="TEXT", help="The question.")],
    llm: Llm = None,
    adapter: Adapter = None,
    max_new_tokens: MaxNewTokens = MAX_NEW_TOKENS,
    max_tokens: MaxTokens = None,
    reduction: Reduction = "resize",
    backend: Backend = "auto",
    precision: Precision = "auto",
    device: Device = 0,
    threads: Threads = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Stream the language model's greedy answer to a question about images.

    \b
    Example:
      visionbridge chat smolvlm photo.jpg --prompt "What does the sign say?"
    """
    from visionbridge.runtime import Encoder
    from visionbridge.runtime.backends.choice import parse_choice
    from visionbridge.runtime.requests import parse_reduction

    require("chat", "export")
    with showing():
        encoder = Encoder.load(bundle, *parse_choice(backend, precision), device)
        with task("Encoding"):
            question = encoder.escape(prompt)
            (features,) = encoder.encode(
                [images], True, max_tokens=max_tokens, reduction=parse_reduction(reduction), prompt=question
            )
        with task("Loading the language model"):
            from visionbridge.integrations import transformers

            model = transformers.load_llm(encoder, llm, trust_remote_code=trust_remote_code, adapter=adapter)
    transformers.chat(model, encoder, prompt, features, max_new_tokens, stream=True)
