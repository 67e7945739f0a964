"""The service as a Ray Serve deployment, with replicas."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from visionbridge.bundle.folder import PathLike, located
from visionbridge.environment import require

require("Ray Serve", "ray", "serve")

from ray import serve  # noqa: E402
from starlette.requests import Request  # noqa: E402
from starlette.responses import JSONResponse, Response  # noqa: E402

from visionbridge.runtime import Encoder, ImageFeatures  # noqa: E402
from visionbridge.runtime.backends.table import BackendName, PrecisionName  # noqa: E402
from visionbridge.serving.chat.settings import ChatSettings  # noqa: E402
from visionbridge.serving.replies import Deferred  # noqa: E402
from visionbridge.serving.routes import Routes  # noqa: E402
from visionbridge.serving.service import Limits, Service  # noqa: E402


class Replica:
    def __init__(
        self,
        load: Callable[[], Encoder],
        limits: Limits,
        api_key: str | None,
        loopback_only: bool,
        chat: ChatSettings | None,
    ) -> None:
        self._service = Service(load(), limits, api_key, loopback_only)
        self._routes = Routes(self._service, chat)

    async def __call__(self, request: Request) -> Response:
        app = self._routes.find(request.method, request.url.path)
        return Deferred(app) if app else JSONResponse({"detail": "POST images to /v1/encode."}, 404)

    async def encode(self, images: Any, **options: Any) -> list[ImageFeatures]:
        """`Encoder.encode`, for another deployment's handle."""
        return await asyncio.to_thread(self._service.encoder.encode, images, **options)


def deployment(
    bundle: PathLike,
    replicas: int | str = 1,
    backend: BackendName = "auto",
    precision: PrecisionName = "auto",
    *,
    cpus: float = 1,
    gpus: float = 0,
    limits: Limits | None = None,
    api_key: str | None = None,
    no_api_key: bool = False,
    threads: int | None = None,
    chat: ChatSettings | None = None,
) -> Any:
    """An application for `serve.run`. Every node must see `bundle` at that path. `replicas` may be `auto`.

    Ray chooses the address. So with no `api_key`, only requests from loopback are answered, unless `no_api_key` is set.
    With `chat`, each replica also answers OpenAI's routes, as under `serve --llm`.
    """
    limits, key = limits or Limits(), (api_key or "").strip() or None
    load = partial(Encoder.load, located(bundle), backend, precision, threads=threads)
    configured = serve.deployment(
        name="visionbridge",
        num_replicas=replicas,
        max_ongoing_requests=limits.max_queue,
        max_queued_requests=limits.max_queue,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
    )
    return configured(Replica).bind(load, limits, key, key is None and not no_api_key, chat)
