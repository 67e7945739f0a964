"""Reads chat messages, in OpenAI's form or transformers', into plain data for a template and a list of images."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from visionbridge.bundle.manifest import Manifest
from visionbridge.errors import VisionBridgeError, shortened
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.video.clips import Video, holds_video
from visionbridge.runtime.requests import ImageRequest, Options
from visionbridge.runtime.video_requests import Request, VideoRequest, video_settings

Messages = Sequence[Mapping[str, Any] | Any]
"""Each message is a dict with a `role` and a `content`, or an object of the `openai` package."""
_SOURCE_KEYS = "url", "path", "base64"
_VIDEO_SETTINGS = {"num_frames": "frames", **{name: name for name in ("fps", "frames", "start", "end", "timestamps")}}
_DETAILS = "auto", "low", "high", "original"
_DEEPEST = 64


@dataclass(frozen=True)
class Attachment:
    """An image or a video in a message. Nothing has been read or fetched for it yet."""

    name: str
    """Where it is, such as `messages[1].content[0]`."""
    value: Any
    may_be_path: bool = False
    """False if a string in `value` must be a URL, as it must in OpenAI's form."""
    low_detail: bool = False
    video: Mapping[str, Any] | None = None
    """For a video, the settings of its `Video`."""

    @property
    def web_address(self) -> str | None:
        is_web = isinstance(self.value, str) and self.value[:8].lower().startswith(("http://", "https://"))
        return self.value if is_web else None

    def request(self, manifest: Manifest, options: Options, local_files: bool, threads: int | None = None) -> Request:
        """Read the image. Raises for a web address, and for a path that may not be opened."""
        kind = "image" if self.video is None else "video"
        if self.value is None:
            raise VisionBridgeError(f"{self.name} has no {kind}. Give it one of {', '.join((kind, *_SOURCE_KEYS))}.")
        if self.web_address:
            raise VisionBridgeError(
                f"{self.name} is a web address, which is not fetched. Send the file as a data: URL, or as bytes."
            )
        source = self.value.source if isinstance(self.value, Video) else self.value
        if not (local_files and self.may_be_path) and any(
            map(_is_path, source if isinstance(source, list | tuple) else [source])
        ):
            raise VisionBridgeError(f"{self.name} must be a data: URL. A file's name is not opened here.")
        if self.video is not None:
            video = (
                replace(self.value, **self.video) if isinstance(self.value, Video) else Video(self.value, **self.video)
            )
            return VideoRequest.open(video, self.name, manifest, options, threads)
        request = ImageRequest(ImageSource.read(self.value, self.name), manifest, options)
        return request.at_low_detail() if self.low_detail else request


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    """JSON data only. A `content` is a string, or a list of parts that have a `type` and any `text`."""
    attachments: list[Attachment]
    """One for each image or video part, in order."""

    @property
    def images(self) -> int:
        return sum(attachment.video is None for attachment in self.attachments)


def _is_path(value: object) -> bool:
    return isinstance(value, str | PathLike) and str(value)[:5].lower() != "data:"


def one_turn(question: str, images: Sequence[Any]) -> Messages:
    """The user's message, with the images and videos first. Features stand for one that is already encoded."""
    parts = [{"type": kind, kind: one} for one in images for kind in ["video" if _is_video(one) else "image"]]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def _is_video(value: Any) -> bool:
    return value.is_video if isinstance(value, ImageFeatures) else holds_video(value)


def read_messages(messages: Messages, manifest: Manifest | None = None) -> Conversation:
    """Raises for anything that is not text, an image or a video, since it would be left out of the prompt.

    With a manifest, it also raises for a video if that bundle takes none.
    """
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise VisionBridgeError("messages must be a list of at least one message, each with a role and a content.")
    plain, attachments = [], []
    for index, given in enumerate(messages):
        name = f"messages[{index}]"
        message = _fields(given, name)
        if not isinstance(message.get("role"), str) or not message["role"].replace("_", "").isalnum():
            raise VisionBridgeError(f"{name} needs a role, such as user.")
        if "audio" in message:
            raise VisionBridgeError(f"{name} has audio, which is not supported.")
        content = message.pop("content", None)
        message = plain_data(message, name)
        if isinstance(content, list | tuple):
            parts = [_read_part(part, f"{name}.content[{number}]") for number, part in enumerate(content)]
            message["content"] = [part for part, _ in parts]
            attachments += [attachment for _, attachment in parts if attachment]
        elif isinstance(content, str):
            message["content"] = plain_data(content, name)
        elif content is not None or not message.get("tool_calls"):
            raise VisionBridgeError(f"The content of {name} must be a string or a list of parts.")
        plain.append(message)
    for video in attachments:
        if manifest is not None and video.video is not None:
            video_settings(manifest, video.name)
    return Conversation(plain, attachments)


def _fields(value: Any, name: str) -> dict[str, Any]:
    """Without those that are None, which the `openai` package writes for all that is not set."""
    value = value.model_dump() if hasattr(value, "model_dump") else value
    if not isinstance(value, Mapping):
        raise VisionBridgeError(f"{name} must be an object, and is a {type(value).__name__}.")
    return {key: item for key, item in value.items() if item is not None}


def _read_part(given: Any, name: str) -> tuple[dict[str, str], Attachment | None]:
    part = _fields(given, name)
    kind = part.get("type")
    if kind in ("text", "refusal"):
        if not isinstance(part.get(kind), str):
            raise VisionBridgeError(f"{name} needs its {kind} as a string.")
        return {"type": "text", "text": plain_data(part[kind], name)}, None
    if kind in ("image_url", "video_url"):
        address = part.get(kind)
        address = _fields(address, name) if isinstance(address, Mapping) else {"url": address}
        if not isinstance(url := address.pop("url", None), str):
            raise VisionBridgeError(f"{name} needs {kind}.url as a string.")
        if kind == "video_url":
            settings = {key: value for key, value in part.items() if key in _VIDEO_SETTINGS} | address
            return {"type": "video"}, Attachment(name, url, video=_video_settings(settings, name))
        if (detail := address.get("detail", "auto")) not in _DETAILS:
            raise VisionBridgeError(f"The detail of {name} must be one of {', '.join(_DETAILS)}.")
        return {"type": "image"}, Attachment(name, url, low_detail=detail == "low")
    if kind in ("image", "video"):
        keys = [key for key in (kind, *_SOURCE_KEYS) if key in part]
        others = {key: value for key, value in part.items() if key not in ("type", *keys[:1])}
        if others and kind == "image":
            raise VisionBridgeError(f"{name} must have one image and no more. It has {shortened(next(iter(others)))}.")
        value = part[keys[0]] if keys else None
        if keys == ["base64"] and isinstance(value, str) and value[:5].lower() != "data:":
            value = f"data:;base64,{value}"
        video = _video_settings(others, name) if kind == "video" else None
        return {"type": kind}, Attachment(name, value, may_be_path=True, video=video)
    raise VisionBridgeError(
        f"{name} has the type {shortened(kind)}. The types are text, image, image_url, video and video_url."
    )


def _video_settings(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    if unknown := [key for key in given if key not in _VIDEO_SETTINGS]:
        raise VisionBridgeError(f"{name} has {shortened(unknown[0])}. A video takes {', '.join(_VIDEO_SETTINGS)}.")
    return {_VIDEO_SETTINGS[key]: value for key, value in given.items()}


def plain_data(value: Any, name: str, depth: int = 0) -> Any:
    """A copy in JSON's own types. A template could call the methods of any other object."""
    if depth > _DEEPEST:
        raise VisionBridgeError(f"{name} is nested over {_DEEPEST} deep.")
    if isinstance(value, str):
        try:
            return value.encode().decode()
        except UnicodeError:
            raise VisionBridgeError(f"{name} has half of a surrogate pair, and so is not valid text.") from None
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, list | tuple):
        return [plain_data(item, name, depth + 1) for item in value]
    if isinstance(value, Mapping) or hasattr(value, "model_dump"):
        fields = value if isinstance(value, Mapping) else _fields(value, name)
        return {plain_data(str(key), name): plain_data(item, name, depth + 1) for key, item in fields.items()}
    raise VisionBridgeError(f"{name} holds a {type(value).__name__}, and may hold only what JSON can.")


def with_parsed_arguments(message: dict[str, Any], name: str) -> dict[str, Any]:
    """OpenAI writes a tool call's arguments as a string of JSON, and templates expect an object."""
    if not message.get("tool_calls"):
        return message
    try:
        calls = []
        for call in message["tool_calls"]:
            function = call.get("function", call)
            if not isinstance(function["name"], str):
                raise TypeError
            if isinstance(arguments := function.get("arguments"), str):
                function = function | {"arguments": plain_data(json.loads(arguments or "{}"), name)}
            calls.append(call | {"function": function} if "function" in call else function)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise VisionBridgeError(f"Each of the tool_calls of {name} needs a name, and arguments in JSON.") from None
    return message | {"tool_calls": calls}
