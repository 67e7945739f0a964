"""Finds what a chat template leaves out, by rendering the messages with a tag at the end of each thing in them."""

import re
from dataclasses import dataclass, field
from typing import Any

from visionbridge.errors import VisionBridgeError

_FENCE = "\ufdd1"
"""A code point that Unicode sets aside for a program's own use."""


@dataclass
class Tagged:
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    names: list[str] = field(default_factory=list)
    """What each tag is on."""
    beside_images: list[int] = field(default_factory=list)
    """One tag from each message that has images."""

    def tag(self, text: str, name: str) -> str:
        self.names.append(name)
        return f"{text.replace(_FENCE, '')}{_FENCE}{len(self.names) - 1}{_FENCE}"

    def check(self, rendered: str) -> None:
        # JSON may have spelt the fence as an escape.
        tags = re.findall(f"{_FENCE}(\\d+){_FENCE}", rendered.replace("\\ufdd1", _FENCE))
        places = {int(number): place for place, number in enumerate(tags)}
        if lost := [name for number, name in enumerate(self.names) if number not in places]:
            raise VisionBridgeError(f"This model's chat template would leave out {lost[0]}.")
        order = [places[number] for number in self.beside_images]
        if order != sorted(order):
            raise VisionBridgeError("The chat template reorders messages that have images. Put them in its order.")


def tagged(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> Tagged:
    result = Tagged()
    for index, message in enumerate(messages):
        name, content = f"messages[{index}]", message["content"]
        if isinstance(content, str):
            content = content and result.tag(content, f"{name}, whose role is {message['role']}")
        else:
            first = len(result.names)
            content = [
                part | {"text": result.tag(part["text"], f"{name}.content[{number}]")} if part.get("text") else part
                for number, part in enumerate(content)
            ]
            if len(result.names) > first and any(part["type"] != "text" for part in content):
                result.beside_images.append(first)
        message = message | {"content": content}
        if message.get("tool_calls"):
            message["tool_calls"] = [
                _named(result, call, f"the tool calls of {name}") for call in message["tool_calls"]
            ]
        result.messages.append(message)
    if tools is not None:
        result.tools = [_named(result, tool, "the tools") for tool in tools]
    return result


def _named(result: Tagged, entry: Any, name: str) -> dict[str, Any]:
    """A tool, or a call of one, with a tag on its name."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise VisionBridgeError("Each tool must be a JSON schema of a function, with a name.")
    function = function | {"name": result.tag(function["name"], name)}
    return entry | {"function": function} if "function" in entry else function
