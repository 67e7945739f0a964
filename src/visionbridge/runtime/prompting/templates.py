"""From a conversation to a prompt's text, by the model's chat template. Nothing that was said may be left out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from visionbridge.bundle.text import Text
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.runtime.prompting.escaping import Escaper
from visionbridge.runtime.prompting.messages import Conversation, plain_data, with_parsed_arguments
from visionbridge.runtime.prompting.omissions import tagged
from visionbridge.runtime.prompting.prompts import marked_kinds

Message = dict[str, Any]
_RESERVED = "messages", "tools", "add_generation_prompt"
_SAMPLE = "0123456789"


class _Parts(list[dict[str, str]]):
    """A template that knows only strings would print this list as Python does, and the LLM would read that."""

    def __repr__(self) -> NoReturn:
        raise TypeError("it takes a message's content only as a string")


class ChatTemplate:
    def __init__(
        self,
        source: str | None,
        how: Text,
        added_tokens: Sequence[str],
        knows_images: bool,
        for_video: "ChatTemplate | None" = None,
    ) -> None:
        """`knows_images` is false for a plain LLM's template, which is given each image as its marker in a string."""
        self._source, self._how, self._added = source, how, added_tokens
        self._for_video = for_video
        self._takes_parts = knows_images and how.layout.place != "front"
        self.escape = Escaper(how, added_tokens, source)

    def render(
        self,
        conversation: Conversation,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text, with a marker for each image. What the messages say stays text, whatever tokens it holds."""
        if self._for_video is not None and conversation.images < len(conversation.attachments):
            return self._for_video.render(conversation, tools, add_generation_prompt, variables)
        if self._source is None:
            return self._without_template(conversation, tools)
        if reserved := [name for name in variables or {} if name in _RESERVED or name in self._how.special_tokens]:
            raise VisionBridgeError(f"The template's variable {reserved[0]} cannot be set.")
        messages = [
            self._prepared(message, f"messages[{index}]") for index, message in enumerate(conversation.messages)
        ]
        settings = _with_strings(plain_data({**(variables or {}), "tools": tools or None}, "A tool"), self.escape)
        settings["add_generation_prompt"] = add_generation_prompt

        # Templates differ in whether they take a content as a string or as parts, and some drop the other in silence.
        failures = []
        for form in self._forms(messages):
            try:
                self._check_nothing_is_lost(form, settings, conversation)
                return self._run(form, settings)
            except VisionBridgeError as error:
                failures.append(error)
        raise failures[0]

    def escaped(self, message: Message) -> Message:
        escape = self._escape_for_assistant if message["role"] == "assistant" else self.escape
        return dict(_with_strings(message, escape))

    @cached_property
    def after_a_reply(self) -> str:
        """What the template closes the assistant's turn with."""
        return self._sample("user", "assistant").rpartition(_SAMPLE)[2]

    @cached_property
    def _escape_for_assistant(self) -> Escaper:
        """An earlier answer keeps the model's own markup, such as `</think>`, which the template may look for."""
        return Escaper(self._how, self._added, self._sample("user", "assistant", "user") or self._source)

    def _sample(self, *roles: str) -> str:
        conversation = [{"role": role, "content": _SAMPLE} for role in roles]
        for form in self._forms(conversation) if self._source else ():
            try:
                if _SAMPLE in (text := self._run(form, {"tools": None, "add_generation_prompt": False})):
                    return text
            except VisionBridgeError:
                continue
        return ""

    def _prepared(self, message: Message, name: str) -> Message:
        message = self.escaped(with_parsed_arguments(message, name))
        if message["role"] == "developer" and "developer" not in str(self._source):  # OpenAI's newer name for it
            message["role"] = "system"
        return message

    def _forms(self, messages: list[Message]) -> Iterator[list[Message]]:
        def as_parts(content: Any) -> Any:
            return [{"type": "text", "text": content}] if isinstance(content, str) else content

        def texts_as_strings(content: Any) -> Any:
            is_text = isinstance(content, str) or all(part["type"] == "text" for part in content)
            return self._as_string(content) if is_text else content

        changes = [lambda content: content, as_parts, texts_as_strings] if self._takes_parts else [self._as_string]
        for change in changes:
            yield [message | {"content": change(message.get("content", ""))} for message in messages]

    def _as_string(self, content: str | list[dict[str, str]]) -> str:
        if isinstance(content, str):
            return content
        layout, pieces = self._how.layout, []
        for part, following in zip(content, [*content[1:], None], strict=False):
            if part["type"] == "text":
                pieces.append(part["text"] + "\n" * (following is not None and following["type"] == "text"))
            elif layout.place != "front":
                marker = (
                    self._how.video.marker if self._how.video and part["type"] == "video" else self._how.image_marker
                )
                pieces.append(marker + ("" if layout.after_images or layout.fence else "\n"))
        return "".join(pieces)

    def _without_template(self, conversation: Conversation, tools: object) -> str:
        if tools or [message["role"] for message in conversation.messages] != ["user"]:
            raise VisionBridgeError("This model has no chat template, so it takes one user message and no tools.")
        return self._as_string(self.escaped(conversation.messages[0]).get("content", ""))

    def _check_nothing_is_lost(
        self, messages: list[Message], settings: dict[str, Any], conversation: Conversation
    ) -> None:
        marked = tagged(messages, settings["tools"])
        text = self._run(marked.messages, settings | {"tools": marked.tools})
        marked.check(text)
        if self._how.layout.place == "front":
            return
        given = ["image" if one.video is None else "video" for one in conversation.attachments]
        written = marked_kinds(self._how, text)
        for kind in "image", "video":
            if written.count(kind) != given.count(kind):
                raise VisionBridgeError(
                    f"The messages have {given.count(kind)} {kind}s, and the chat template writes "
                    f"{written.count(kind)}. It may take {kind}s only in the user's messages."
                )
        if written != given:
            raise VisionBridgeError("The chat template puts a message's images and videos in another order. Follow it.")

    def _run(self, messages: list[Message], settings: Mapping[str, Any]) -> str:
        from visionbridge.runtime.prompting.sandbox import TemplateRefusal, compile_template  # Jinja is slow to import

        guarded = [m | {"content": _Parts(m["content"])} if isinstance(m["content"], list) else m for m in messages]
        try:
            return compile_template(self._source).render({**self._how.special_tokens, **settings}, messages=guarded)
        except TemplateRefusal as error:
            raise VisionBridgeError(f"The chat template refuses these messages: {summary(error)}") from error
        except Exception as error:  # a template is a program
            raise VisionBridgeError(
                f"The bundle's chat template fails on these messages: {summary(error).rstrip('.')}. If a fine-tune "
                "replaced it with one for text alone, export again with its base model's, by --processor-from."
            ) from error


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
