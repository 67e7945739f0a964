"""The part of the manifest that says how images enter a prompt. runtime.prompting applies it."""

from typing import Annotated, Literal

from msgspec import Meta

from visionbridge.records import LARGEST_INT32, LARGEST_LENGTH, Ceiling, FileName, Record

NO_TOKEN = -200
"""The placeholder's id where the vocabulary has none."""
_LARGEST_FLOAT32 = 3.4028234663852886e38
TokenId = Annotated[int, Meta(ge=-LARGEST_INT32, le=LARGEST_INT32)]


class Layout(Record, frozen=True):
    """The text that replaces an image's marker, in which `{rows}` stands for one placeholder per embedding."""

    single: str = "{rows}"
    """The text of an image that is not written tile by tile."""
    tile: str | None = None
    """If set, an image with a grid is written tile by tile. `{row}`, `{column}` and `{number}` count from 1."""
    row_end: str = ""
    """Follows each row of tiles."""
    overview: str = "{rows}"
    """The text of the last tile, which shows the whole image and follows the grid."""
    line_break: str = ""
    """Goes between the rows of a grid of merged patches."""
    fence: str = ""
    """A token that surrounds each image. Two adjacent images share one, so a doubled fence is written once."""
    spacing: Literal["kept", "after_fence", "trimmed", "one_line"] = "kept"
    """`after_fence` puts a space between a fence and a word. `trimmed` strips spaces from the text around images.
    `one_line` strips all white space from that text, and turns its newlines and underscores into spaces."""
    start: str = ""
    """Before the text, in place of the tokenizer's special tokens."""
    after_images: str = ""
    """After the last image, in place of the tokenizer's special tokens."""
    end: str = ""
    place: Literal["marker", "front", "cross_attention"] = "marker"
    """Embeddings go where the marker is, or before all the text, or not into the sequence at all."""
    positions: Literal["flat", "mrope", "xdrope"] = "flat"
    first_position: Annotated[int, Meta(ge=0, le=LARGEST_LENGTH)] = 0
    attention: Literal["causal", "images", "prompt"] = "causal"
    """What the LLM attends to in both directions: nothing, each image, or the whole prompt."""
    grid_start: str = ""
    """Before the first tile of an image that is written tile by tile."""
    tile_separator: str = ""
    """Goes between the tiles of a row."""
    row_separator: str = ""
    """Goes between two rows of tiles."""
    overview_first: bool = False
    """The whole image goes before `grid_start`, and not after the tiles."""
    uneven: bool = False
    """Each tile has the image's `tile_tokens` embeddings, and the whole image has the rest."""
    label: str = ""
    """Before each image in a prompt. `{index}` counts the prompt's images from 0."""

    def check(self) -> None:
        """Raise ValueError if the fields cannot make a sound prompt."""
        texts = (self.single,) if self.tile is None else (self.single, self.tile, self.overview)
        if self.place == "marker" and not all("{rows}" in text for text in texts):
            raise ValueError("the layout's single, tile and overview must each hold {rows}")
        if self.spacing == "after_fence" and not self.fence:
            raise ValueError("the spacing after_fence needs a fence")


class VideoLayout(Record, frozen=True):
    """The text that replaces a video's marker: `start`, then each `item` with `separator` between, and then `end`."""

    marker: Annotated[str, Meta(min_length=1)]
    """What stands for a video in a chat template's text."""
    placeholder: Annotated[str, Meta(min_length=1)]
    placeholder_id: TokenId
    frames: Literal[1, 2] = 1
    """In one item."""
    start: str = ""
    """`{count}` is the number of frames in words, and `{duration}` the video's length as H:MM:SS."""
    item: str = "{rows}"
    """`{number}` counts from 1. The item's time is `{seconds}` with one decimal, or `{clock}` as MM:SS. That of
    a pair's first frame is `{first_seconds}` with one decimal, or `{first_whole_seconds}` rounded down."""
    separator: str = ""
    end: str = ""
    """`{row}` is one placeholder, for the model's newline."""
    wrapper: str = ""
    """A longer text around the marker, which is replaced with it."""
    time: Literal["items", "seconds", "separate"] = "items"
    """Under M-RoPE, time counts the items, or follows the clock, or each item is placed as an image is."""
    positions_per_second: Annotated[float, Meta(gt=0, le=1000)] = 1
    chat_template: FileName | None = None
    """For messages that hold a video, if the usual template is not used for those."""
    seconds_first: bool = False
    """An item's time is rounded to float32 in seconds, and then scaled. Otherwise the step between items is scaled."""
    as_image: bool = False
    """An item's `{rows}` is all that an image's layout writes. The video has its label, among videos alone."""

    def check(self, text: "Text") -> None:
        """Raise ValueError if the fields cannot make a sound prompt beside those for images."""
        if self.item.count("{rows}") != 1:
            raise ValueError("the video's item must hold {rows} once")
        if self.as_image != text.layout.uneven:
            raise ValueError("the video's as_image must be set exactly if the layout is uneven")
        if self.marker in text.image_marker or text.image_marker in self.marker:
            raise ValueError("neither the video's marker nor the image's may hold the other")
        if self.wrapper and self.wrapper.count(self.marker) != 1:
            raise ValueError("the video's wrapper must hold its marker once")
        if (self.placeholder == text.placeholder) != (self.placeholder_id == text.placeholder_id):
            raise ValueError("the video must share both the image's placeholder and its id, or neither")


class EndToken(Record, frozen=True):
    """A token that ends an image, and whose embedding comes from the projector in place of the LLM's table."""

    id: TokenId
    embedding: tuple[Annotated[float, Meta(ge=-_LARGEST_FLOAT32, le=_LARGEST_FLOAT32)], ...]


class Text(Record, frozen=True):
    tokenizer: FileName
    placeholder: Annotated[str, Meta(min_length=1)]
    placeholder_id: TokenId
    pad_id: TokenId
    layout: Layout
    chat_template: FileName | None = None
    special_tokens: dict[str, str] = {}
    marker: str | None = None
    """What stands for an image in a chat template's text, if that is not the placeholder."""
    embedding_scale: Annotated[float, Meta(gt=0, le=_LARGEST_FLOAT32)] = 1.0
    """What the LLM multiplies its text embeddings by. Images' embeddings are not scaled."""
    end_token: EndToken | None = None

    video: VideoLayout | None = None

    @property
    def placeholder_ids(self) -> tuple[int, int]:
        """An image's and a video's, which may be the same."""
        return self.placeholder_id, (self.video or self).placeholder_id

    @property
    def image_marker(self) -> str:
        return self.marker or self.placeholder


class Instruction(Record, frozen=True):
    """For a tower that reads the prompt."""

    tokenizer: FileName
    longest: Ceiling
    """The most ids that the tower takes."""
