"""`Bridge`: from rows to an LLM's inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from visionbridge.bundle.copies import read_checked
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.identity import tower_id
from visionbridge.bundle.manifest import Manifest
from visionbridge.bundle.probes import Probes
from visionbridge.bundle.rules import BestFit
from visionbridge.bundle.text import NO_TOKEN, Text
from visionbridge.engines.gpu import Gpu
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.escaping import escape, unescape
from visionbridge.runtime.features import Features, flatten
from visionbridge.runtime.jobs import Options, geometry_of
from visionbridge.runtime.prompts import PaddingSide, Prompt, Prompter, check_context, open_tokenizer
from visionbridge.runtime.slots import check_tower
from visionbridge.runtime.stitching import Stitcher


class Bridge:
    """All of `Encoder` that needs no tower, for a machine that gets its rows from another."""

    gpu: Gpu | None = None
    """Where the rows are made."""

    def __init__(self, bundle: Bundle | PathLike) -> None:
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
        # Read now, since the folder may change, and parsed on first use, which takes longer.
        text, reader = self.manifest.text, self.manifest.instruction
        names = [
            *([text.tokenizer, text.chat_template, self.manifest.probes] if text else []),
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
        """What `encode` makes of its arguments, less whatever this tower's rows do not depend on."""
        rule, reads, ids = geometry_of(self.manifest), self.manifest.instruction, None
        text = None
        if reads is not None:
            if not isinstance(prompt, str):
                raise VisionBridgeError("This model's rows depend on the question. Pass its text as the prompt.")
            text = unescape(prompt.replace(self.text.image_marker, ""))
            ids = tuple(map(int, self._instruction_tokenizer.encode(text).ids))
            if len(ids) > reads.longest:
                raise VisionBridgeError(f"The prompt has {len(ids)} tokens, and the tower reads up to {reads.longest}.")
        accompanied = accompanied and isinstance(rule, BestFit) and rule.several is not None
        return Options(max_tokens, reduction, ids, accompanied, text).checked(self.manifest)

    def count_tokens(self, width: int, height: int, max_tokens: int | None = None, reduction: str = "resize") -> int:
        """The number of rows for an image of this size, upright, without running anything."""
        return Options(max_tokens, reduction).checked(self.manifest).count(self.manifest, width, height)

    def prompt(
        self,
        text: str | Sequence[str],
        features: Features = (),
        padding_side: PaddingSide = "left",
        add_special_tokens: bool | None = None,
    ) -> Prompt:
        """Tokenize text that has one placeholder for each image, as the model's processor would.

        Padding is on the left by default, since generation from a batch is wrong otherwise. The tokenizer's special
        tokens are added unless the text already starts with its first token, or `add_special_tokens` says otherwise.
        """
        images, groups = flatten(features)
        self.check_tower(images)
        return self._prompter(text, groups or images, padding_side, add_special_tokens)

    def escape(self, text: str) -> str:
        """A user's text, made safe to put into a chat template or a prompt.

        The placeholder, and the tokens that the template or the image layout write, are then plain text to `prompt`.
        """
        return escape(text, self.text, self._prompter.added_tokens, self.chat_template)

    def check_tower(self, features: Features) -> None:
        """Raise if an image says that another tower made it."""
        check_tower(flatten(features)[0], tower_id(self.manifest))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of token ids, special ones included."""
        return str(self._prompter.tokenizer.decode(ids, skip_special_tokens=False))

    def check_context(self, prompt: Prompt, features: Features, context: int | None) -> None:
        """Raise, with the `max_tokens` that would do, unless each prompt leaves room in the LLM's context."""
        check_context(self.text, prompt, features, context)

    def stitch(
        self,
        prompt: Prompt | Any,
        features: Features,
        embed: Any,
        check_llm: bool = True,
        placeholder_id: int | None = None,
    ) -> Any:
        """The LLM's `inputs_embeds`, `[batch, length, hidden]`, in the dtype and on the device of `embed`.

        `prompt` is a `Prompt` or expanded ids, and `embed` the LLM's embedding table or a callable from ids to
        embeddings. Unless `check_llm` is off, an LLM other than the bundle's is refused. A bundle that has no
        placeholder puts the rows before the text, unless it is given a `placeholder_id`.
        """
        stitcher = self._stitcher
        if placeholder_id is not None:
            place = "marker" if stitcher.place == "front" else stitcher.place
            stitcher = replace(stitcher, placeholder_id=placeholder_id, place=place)
        return stitcher.stitch(prompt, features, embed, check_llm)

    def deepstack_rows(self, prompt: Prompt | Any, features: Features, like: Any) -> Any:
        """`[layers, batch, length, hidden]`, zero at text, to add to the hidden states after the LLM's first layers.

        `like` is what `stitch` gave, whose dtype and device the result has. There are no layers for most models.
        """
        if not self.manifest.deepstack:
            return like[None][:0]
        return self._stitcher.deepstack_rows(prompt, features, self.manifest.deepstack, like)

    def cross_attention_rows(self, prompt: Prompt | Any, features: Features, like: Any) -> Any:
        """`[batch, images, rows, hidden]`, padded with zeros, for an LLM that reads its images by cross-attention."""
        if self._stitcher.place != "cross_attention":
            raise VisionBridgeError("This model's rows go into the sequence, which `stitch` does.")
        shape = int(self.manifest.output.shape[1]), self.hidden_size
        return self._stitcher.cross_attention_rows(prompt, features, shape, like)

    @property
    def text(self) -> Text:
        if self.manifest.text is None:
            raise VisionBridgeError("This bundle has no tokenizer. Export it with one.")
        return self.manifest.text

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.text, self._files[self.text.tokenizer])

    @cached_property
    def _stitcher(self) -> Stitcher:
        if (text := self.manifest.text) is None:
            return Stitcher(NO_TOKEN, "front", tower_id(self.manifest))
        sample = Probes.load(self._files[self.manifest.probes]).embedding
        tower, scale = tower_id(self.manifest), text.embedding_scale
        return Stitcher(text.placeholder_id, text.layout.place, tower, sample, scale, self._prompter)

    @cached_property
    def _instruction_tokenizer(self) -> Any:
        assert self.manifest.instruction is not None
        return open_tokenizer(self._files[self.manifest.instruction.tokenizer])
