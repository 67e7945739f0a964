"""The manifest's account of how images enter a prompt. runtime.prompts applies it."""

from typing import Literal

from visionbridge.records import FileName, Positive, Record

NO_TOKEN = -200
"""The placeholder's id where the vocabulary has none."""


class Layout(Record, frozen=True):
    """The text that replaces an image's marker, in which `{rows}` stands for a placeholder for each row."""

    single: str = "{rows}"
    """A whole image."""
    tile: str | None = None
    """If set, an image with a grid is written tile by tile. `{row}` and `{column}` count from 1."""
    row_end: str = ""
    overview: str = "{rows}"
    """The last tile, after its grid."""
    line_break: str = ""
    """Between the lines of a grid of rows."""
    fence: str = ""
    """A token that is written once where it would be twice."""
    spacing: Literal["kept", "after_fence", "trimmed"] = "kept"
    """A space may be put between a fence and a word, or taken from around each piece of the text."""
    start: str = ""
    """Before the text, in place of the tokenizer's special tokens."""
    after_images: str = ""
    """After the last image, in place of the tokenizer's special tokens."""
    end: str = ""
    place: Literal["marker", "front", "cross_attention"] = "marker"
    """Rows go where the marker is, or before all else, or not into the sequence at all."""
    positions: Literal["flat", "mrope"] = "flat"
    first_position: int = 0
    attention: Literal["causal", "images", "prompt"] = "causal"
    """What the LLM attends to in both directions: nothing, each image, or the whole prompt."""


class Text(Record, frozen=True):
    tokenizer: FileName
    placeholder: str
    placeholder_id: int
    pad_id: int
    layout: Layout
    chat_template: FileName | None = None
    special_tokens: dict[str, str] = {}
    marker: str | None = None
    """What stands for an image in a chat template's text, if that is not the placeholder."""
    embedding_scale: float = 1.0
    """What the LLM multiplies its table's rows by. Images' rows are not scaled."""

    @property
    def image_marker(self) -> str:
        return self.marker or self.placeholder


class Instruction(Record, frozen=True):
    """For a tower that reads the prompt."""

    tokenizer: FileName
    longest: Positive
