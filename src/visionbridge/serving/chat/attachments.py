"""From the images in a client's messages to requests for the encoder. A client never names a local file."""

from dataclasses import replace

from visionbridge.runtime.prompting.messages import Conversation
from visionbridge.runtime.requests import Options
from visionbridge.runtime.video_requests import Request
from visionbridge.serving.chat.fetching import Fetcher
from visionbridge.serving.requests import MOST_IMAGES, Refusal
from visionbridge.serving.service import Exchange


async def requests_for(
    conversation: Conversation, options: Options, exchange: Exchange, fetcher: Fetcher
) -> list[Request]:
    attachments = conversation.attachments
    if len(attachments) > MOST_IMAGES:
        raise Refusal(413, f"A request may have {MOST_IMAGES} images.")
    if other := next((image for image in attachments if not isinstance(image.value, str)), None):
        raise Refusal(400, f"{other.name} needs its file as a URL.")
    if addresses := {image.name: image.web_address for image in attachments if image.web_address}:
        files = await exchange.while_connected(fetcher.fetch_all(addresses, exchange.take_in))
        attachments = [replace(image, value=files.get(image.name, image.value)) for image in attachments]
    manifest = exchange.service.encoder.manifest
    return await exchange.compute(
        lambda: [image.request(manifest, options, local_files=False) for image in attachments],
        is_long=conversation.images < len(attachments),
    )
