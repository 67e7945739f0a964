"""`Bridge`: from embeddings to an LLM's inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

from visionbridge.bundle.copies import read_checked
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.identity import tower_id
from visionbridge.bundle.manifest import Manifest
from visionbridge.bundle.probes import Probes
from visionbridge.bundle.text import NO_TOKEN, Text
from visionbridge.engines.gpu import Gpu
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.features import Features, flatten
from visionbridge.runtime.media.video.clips import Video, VideoFileInput
from visionbridge.runtime.prompting.answers import AnswerReader
from visionbridge.runtime.prompting.escaping import unescape
from visionbridge.runtime.prompting.messages import Messages, read_messages
from visionbridge.runtime.prompting.prompts import PaddingSide, Prompt, Prompter, check_context, open_tokenizer
from visionbridge.runtime.prompting.slots import check_tower
from visionbridge.runtime.prompting.stitching import Stitcher, TokenIds
from visionbridge.runtime.prompting.templates import ChatTemplate
from visionbridge.runtime.requests import Options, ReductionName, geometry_of
from visionbridge.runtime.video_requests import VideoRequest


class Bridge:
    """All of `Encoder` that needs no tower, for a machine that gets its embeddings from another.

    Args:
        bundle: The bundle's folder. Only its manifest, tokenizer, template and probes are read.

    Raises:
        VisionBridgeError: It is not a bundle, or is damaged.
    """

    gpu: Gpu | None = None
    """Where the embeddings are made."""

    def __init__(self, bundle: Bundle | PathLike) -> None:
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
        # Read now, since the folder may change, and parsed on first use, which takes longer.
        text, reader = self.manifest.text, self.manifest.instruction
        names = [
            *([text.tokenizer, text.chat_template, self.manifest.probes] if text else []),
            text and text.video and text.video.chat_template,
            reader and reader.tokenizer,
        ]
        self._files = {name: read_checked(self.bundle, name) for name in names if name}

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    @property
    def hidden_size(self) -> int:
        return self.manifest.hidden_size

    @property
    def tokenizer_json(self) -> str:
        return self._files[self.text.tokenizer].decode()

    @property
    def chat_template(self) -> str | None:
        return self.text.chat_template and self._files[self.text.chat_template].decode()

    def options(
        self,
        max_tokens: int | None = None,
        reduction: str = "resize",
        prompt: str | None = None,
        accompanied: bool = False,
    ) -> Options:
        """Check `encode`'s arguments, and keep those that this tower's embeddings depend on."""
        rule, reads, ids = geometry_of(self.manifest), self.manifest.instruction, None
        text = None
        if reads is not None:
            if not isinstance(prompt, str):
                raise VisionBridgeError("This model's embeddings depend on the question. Pass its text as the prompt.")
            text = unescape(prompt.replace(self.text.image_marker, ""))
            ids = tuple(map(int, self._instruction_tokenizer.encode(text).ids))
            if len(ids) > reads.longest:
                raise VisionBridgeError(f"The prompt has {len(ids)} tokens, and the tower reads up to {reads.longest}.")
        accompanied = accompanied and rule.among_others() is not rule
        return Options(max_tokens, reduction, ids, accompanied, text).checked(self.manifest)

    def count_tokens(
        self,
        width: int | Video | VideoFileInput,
        height: int | None = None,
        max_tokens: int | None = None,
        reduction: ReductionName = "resize",
    ) -> int:
        """Count an image's or a video's embeddings, without decoding or running anything.

        Args:
            width, height: The upright image's size, in pixels. Or, in place of both, a video as `encode` takes it.
            max_tokens, reduction: As in `encode`.

        Returns:
            The length of the `embeddings` that `encode` would give.

        Raises:
            VisionBridgeError: `encode` would refuse an image of this size, this video, or these options.
        """
        given: Any = width
        options = Options(max_tokens, reduction).checked(self.manifest)
        if isinstance(given, Real) != (height is not None):
            raise VisionBridgeError("count_tokens takes a width and a height, or one video.")
        if height is not None:
            return options.count(self.manifest, given, height)
        video = given if isinstance(given, Video) else Video(given)
        return VideoRequest.open(video, "the video", self.manifest, options).tokens()

    def prompt(
        self,
        text: str | Sequence[str],
        features: Features = (),
        padding_side: PaddingSide = "left",
        add_special_tokens: bool | None = None,
    ) -> Prompt:
        """Tokenize text that has one marker for each image or video, as the model's processor would.

        Args:
            text: One prompt or a batch of them, as a chat template gives them.
            features: What `encode` returned: one flat list in the order of the placeholders, or a list for each text.
            padding_side: Generation from a batch needs the default, `left`.
            add_special_tokens: By default they are added, unless the text already starts with the first of them.

        Returns:
            The ids, in which each image has a placeholder for each of its embeddings, with their mask and positions.

        Raises:
            VisionBridgeError: Placeholders and images differ in number, or another tower made the embeddings.
        """
        images, groups = flatten(features)
        self.check_tower(images)
        return self._prompter(text, groups or images, padding_side, add_special_tokens)

    def render_messages(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Apply the bundle's chat template, for images that were encoded elsewhere. No image is read.

        Args:
            messages, tools, add_generation_prompt, variables: As in `Encoder.encode_messages`.

        Returns:
            The text for `prompt`, with a marker for each image.

        Raises:
            VisionBridgeError: The messages are malformed, or the template refuses them or would leave a part out.
        """
        return self.template.render(read_messages(messages, self.manifest), tools, add_generation_prompt, variables)

    def escape(self, text: str) -> str:
        """A user's text, made safe to put into a chat template or a prompt.

        The placeholder, and the tokens that the template or the image layout write, are then plain text to `prompt`.
        """
        return self.template.escape(text)

    def check_tower(self, features: Features) -> None:
        """Raise if an image says that another tower made it."""
        check_tower(flatten(features)[0], tower_id(self.manifest))

    def tokenize(self, text: str) -> list[int]:
        """The ids of text as it is, with no special tokens added and no placeholder expanded."""
        return self._prompter.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of token ids, special ones included."""
        return str(self._prompter.tokenizer.decode(list(ids), skip_special_tokens=False))

    def answer_reader(self, stop_ids: Iterable[int]) -> AnswerReader:
        """For an LLM that stops at these tokens. The template's end of a turn stops it too, listed or not."""
        closing = self.template.after_a_reply + self.text.special_tokens.get("eos_token", "")
        # A model may also stop at a word or a line break, which is content.
        special = {token.id for token in self._prompter.added_tokens if token.special}
        stops = {*stop_ids, *special.intersection(self.tokenize(closing))}
        return AnswerReader(self.decode, stops, stops & special)

    def check_context(self, prompt: Prompt, features: Features, context: int | None) -> None:
        """Check that each prompt leaves room for an answer in the LLM's `context`, which is in tokens.

        Raises:
            VisionBridgeError: One does not. The message gives the `max_tokens` that would fit.
        """
        check_context(self.text, prompt, features, context)

    def stitch(
        self,
        prompt: Prompt | TokenIds,
        features: Features,
        embed: Any,
        check_llm: bool = True,
        placeholder_id: int | None = None,
    ) -> Any:
        """Look up the text's embeddings, and put the images' in place of their placeholders.

        Args:
            prompt: What `prompt` returned, or token ids whose placeholders are already expanded.
            features: The images that the prompt was made for, in the same order.
            embed: The LLM's embedding table, or a callable from ids to embeddings, in numpy, CuPy or torch.
            check_llm: False allows an LLM other than the one that the bundle was exported for.
            placeholder_id: For a bundle that has no placeholder. Without it, the images go before the text.

        Returns:
            The LLM's `inputs_embeds`, `[batch, length, hidden]`, in the library, dtype and device of `embed`.

        Raises:
            VisionBridgeError: An image does not fit its place, overflows the dtype, or is for another LLM.
        """
        stitcher = self._stitcher
        if placeholder_id is not None:
            place = "marker" if stitcher.place == "front" else stitcher.place
            stitcher = replace(stitcher, placeholder_id=placeholder_id, place=place)
        return stitcher.stitch(prompt, features, embed, check_llm)

    def deepstack_rows(self, prompt: Prompt | TokenIds, features: Features, like: Any) -> Any:
        """The embeddings that Qwen3-VL adds to its hidden states after each of its first layers.

        Args:
            prompt, features: As in `stitch`.
            like: What `stitch` returned. The result has its dtype and device.

        Returns:
            `[layers, batch, length, hidden]`, with zeros at the text. Most models have no such layers.

        Raises:
            VisionBridgeError: As `stitch` does, or an image lacks its `deepstack`.
        """
        if not self.manifest.deepstack:
            return like[None][:0]
        return self._stitcher.deepstack_rows(prompt, features, self.manifest.deepstack, like)

    def cross_attention_rows(self, prompt: Prompt | TokenIds, features: Features, like: Any) -> Any:
        """The images for an LLM that reads them by cross-attention, as Idefics does.

        Args:
            prompt, features, like: As in `deepstack_rows`.

        Returns:
            `[batch, images, tokens, hidden]`, padded with zeros.

        Raises:
            VisionBridgeError: The model takes its images in the sequence.
        """
        if self._stitcher.place != "cross_attention":
            raise VisionBridgeError("This model's embeddings go into the sequence, which `stitch` does.")
        shape = int(self.manifest.output.shape[1]), self.hidden_size
        return self._stitcher.cross_attention_rows(prompt, features, shape, like)

    @property
    def text(self) -> Text:
        if self.manifest.text is None:
            raise VisionBridgeError("This bundle has no tokenizer. Export it with one.")
        return self.manifest.text

    @cached_property
    def template(self) -> ChatTemplate:
        # A tower that reads the question must be given the very text that the LLM is, so no template applies.
        source = self.chat_template if self.manifest.instruction is None else None
        added = [token.content for token in self._prompter.added_tokens]
        knows_images, other = (
            bool(self.manifest.source.tower_modules),
            self.text.video and self.text.video.chat_template,
        )
        for_video = ChatTemplate(self._files[other].decode(), self.text, added, knows_images) if other else None
        return ChatTemplate(source, self.text, added, knows_images, for_video)

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.text, self._files[self.text.tokenizer])

    @cached_property
    def _stitcher(self) -> Stitcher:
        if (text := self.manifest.text) is None:
            return Stitcher(NO_TOKEN, "front", tower_id(self.manifest))
        sample = Probes.load(self._files[self.manifest.probes]).embedding
        tower, scale = tower_id(self.manifest), text.embedding_scale
        video_id = text.placeholder_ids[1] if len(set(text.placeholder_ids)) > 1 else None
        return Stitcher(
            text.placeholder_id, text.layout.place, tower, sample, scale, self._prompter, video_id, text.end_token
        )

    @cached_property
    def _instruction_tokenizer(self) -> Any:
        assert self.manifest.instruction is not None
        return open_tokenizer(self._files[self.manifest.instruction.tokenizer])
