from typing import Annotated

from typer import Option

from visionbridge.cli.options import Backend, BundlePath, Device, Precision, Threads
from visionbridge.environment import require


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
    backend: Backend = "auto",
    precision: Precision = "auto",
    device: Device = 0,
    threads: Threads = None,
) -> None:
    """Serve a bundle over HTTP: POST images to /v1/encode, and get their embeddings as safetensors.

    \b
    Example:
      visionbridge serve smolvlm --port 8000
      curl --data-binary @photo.jpg http://127.0.0.1:8000/v1/encode --output embeddings.safetensors
    """
    require("serve", "serve")
    from visionbridge.runtime import Encoder
    from visionbridge.runtime.backends.choice import parse_choice
    from visionbridge.serving import http
    from visionbridge.serving.service import Limits

    key = (api_key or "").strip() or None
    with http.bind(host, port, no_api_key or key is not None) as listener:
        encoder = Encoder.load(bundle, *parse_choice(backend, precision), device, cache_mb * 2**20)
        limits = Limits(max_queue, max_body_mb * 2**20, batch_tokens, max_memory_mb * 2**20)
        http.serve(http.create_app(encoder, limits, key), listener)
