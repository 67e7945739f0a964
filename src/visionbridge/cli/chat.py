from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from visionbridge.cli.options import (
    Adapter,
    Backend,
    BundlePath,
    Device,
    End,
    Fps,
    Frames,
    Llm,
    MaxNewTokens,
    MaxTokens,
    Precision,
    Reduction,
    Start,
    Threads,
    TrustRemoteCode,
    frames_of,
)
from visionbridge.defaults import MAX_NEW_TOKENS
from visionbridge.environment import require
from visionbridge.progress import showing, task


def chat(
    bundle: BundlePath,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_VIDEO...", help="The files to ask about.")],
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
    backend: Backend = "auto",
    precision: Precision = "auto",
    device: Device = 0,
    threads: Threads = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Stream the language model's greedy answer to a question about images or videos.

    \b
    Example:
      visionbridge chat smolvlm photo.jpg --prompt "What does the sign say?"
    """
    from visionbridge.integrations.generation import greedy_text, load_language_model
    from visionbridge.runtime import Encoder
    from visionbridge.runtime.backends.choice import parse_choice
    from visionbridge.runtime.media.video.clips import with_frames
    from visionbridge.runtime.prompting.messages import one_turn
    from visionbridge.runtime.requests import parse_reduction

    chosen = frames_of(fps, frames, start, end)
    if not str(llm).lower().endswith(".gguf"):
        require("chat", "export")
    with showing():
        encoder = Encoder.load(bundle, *parse_choice(backend, precision), device)
        with task("Encoding"):
            messages, how = one_turn(prompt, [with_frames(path, chosen) for path in images]), parse_reduction(reduction)
            ids, features = encoder.encode_messages(messages, True, max_tokens=max_tokens, reduction=how)
        with task("Loading the language model"):
            model = load_language_model(encoder, llm, adapter=adapter, trust_remote_code=trust_remote_code)
    greedy_text(model, encoder, ids, features, max_new_tokens, stream=True)
