from typing import Annotated

from typer import Option

from visionbridge.cli.options import (
    Adapter,
    Backend,
    BundlePath,
    Device,
    MaxTokens,
    Precision,
    Reduction,
    Threads,
    TrustRemoteCode,
)
from visionbridge.environment import require
from visionbridge.errors import VisionBridgeError


def serve(
    bundle: BundlePath,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but this machine's own needs a key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="VISIONBRIDGE_API_KEY", help="What clients must send.")
    ] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Let other machines in with no key.")] = False,
    max_queue: Annotated[int, Option(metavar="N", min=1, help="Requests at once; more get 429.")] = 256,
    max_body_mb: Annotated[int, Option(metavar="N", min=1, help="The largest request, in MiB.")] = 64,
    max_memory_mb: Annotated[
        int, Option(metavar="N", min=1, help="For all requests' bodies, pixels and embeddings, in MiB.")
    ] = 2048,
    batch_tokens: Annotated[
        int | None, Option(metavar="N", min=1, help="Tokens in one call. Default: 2048 on a CPU, 32768 on a GPU.")
    ] = None,
    cache_mb: Annotated[int, Option(metavar="N", min=0, help="For recent images' embeddings, in MiB.")] = 256,
    llm: Annotated[
        str | None,
        Option(metavar="MODEL|FILE.gguf|URL", help="Adds OpenAI's chat routes, by transformers, llama.cpp or vLLM."),
    ] = None,
    model_name: Annotated[
        str | None, Option(metavar="NAME", help="What chat clients call the model. Default: the bundle's source.")
    ] = None,
    media_host: Annotated[
        list[str] | None, Option(metavar="HOST", help="A host from which a chat's images may be fetched. Repeatable.")
    ] = None,
    context: Annotated[int | None, Option(metavar="N", min=2, help="Tokens in a chat's prompt and answer.")] = None,
    max_tokens: MaxTokens = None,
    reduction: Reduction = "resize",
    adapter: Adapter = None,
    trust_remote_code: TrustRemoteCode = False,
    backend: Backend = "auto",
    precision: Precision = "auto",
    device: Device = 0,
    threads: Threads = None,
) -> None:
    """Serve a bundle over HTTP: embeddings from /v1/encode and, with --llm, OpenAI's /v1/chat/completions.

    \b
    Example:
      visionbridge serve smolvlm --port 8000
      visionbridge serve smolvlm --llm HuggingFaceTB/SmolVLM-256M-Instruct
      curl --data-binary @photo.jpg http://127.0.0.1:8000/v1/encode --output embeddings.safetensors
    """
    require("serve", "serve")
    from visionbridge.runtime import Encoder
    from visionbridge.runtime.backends.choice import parse_choice
    from visionbridge.runtime.requests import parse_reduction
    from visionbridge.serving import http
    from visionbridge.serving.chat.settings import ChatSettings
    from visionbridge.serving.service import Limits

    chat = None
    if llm is not None:
        how = parse_reduction(reduction)
        chat = ChatSettings(llm, model_name, media_host or (), max_tokens, how, context, adapter, trust_remote_code)
    elif model_name or media_host or context or max_tokens or reduction != "resize" or adapter:
        raise VisionBridgeError("Those options are for the chat routes, which need --llm.")
    key = (api_key or "").strip() or None
    with http.bind(host, port, no_api_key or key is not None) as listener:
        encoder = Encoder.load(bundle, *parse_choice(backend, precision), device, cache_mb * 2**20)
        limits = Limits(max_queue, max_body_mb * 2**20, batch_tokens, max_memory_mb * 2**20)
        http.serve(http.create_app(encoder, limits, key, chat), listener)
