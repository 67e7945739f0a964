"""Which pages of a document are taken, and at what resolution."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from numbers import Integral, Real
from typing import Any, Self

from visionbridge.errors import VisionBridgeError, shortened
from visionbridge.runtime.media.tiff import MAX_PAGES

PageNumbers = str | int | Iterable[int]
_MOST_DPI = 2400
_SPAN = re.compile(r"\s*([0-9]{1,9})\s*(?:([-\N{EN DASH}])\s*([0-9]{1,9})?\s*)?")


class PageRangeError(VisionBridgeError):
    """A sound document lacks a page that was asked for."""


@dataclass(frozen=True)
class PageChoice:
    spans: tuple[tuple[int, int | None], ...] | None = None
    """The first and last page of each range, counted from 1. A last page of None is the document's."""
    dpi: float | None = None

    @classmethod
    def parse(cls, pages: PageNumbers | None, dpi: float | None) -> Self:
        if dpi is not None and (isinstance(dpi, bool) or not isinstance(dpi, Real) or not 1 <= dpi <= _MOST_DPI):
            raise VisionBridgeError(f"dpi must be a number from 1 to {_MOST_DPI}, not {shortened(dpi)}.")
        return cls(None if pages is None else _spans(pages), None if dpi is None else float(dpi))

    def __bool__(self) -> bool:
        return self.spans is not None or self.dpi is not None

    def numbers(self, count: int, name: str) -> list[int]:
        """The chosen pages of a document that has `count`, each once, in the order that they were asked for."""
        spans = self.spans or ((1, None),)
        if (highest := max(last or first for first, last in spans)) > count:
            raise PageRangeError(f"There is no page {highest} in {name}, which has {count} page{'s' * (count != 1)}.")
        return list(dict.fromkeys(number for first, last in spans for number in range(first, (last or count) + 1)))

    def require_document(self, found: bool) -> None:
        if self and not found:
            raise VisionBridgeError("pages and dpi are for a PDF or a TIFF, and there is none among the files.")


def _spans(pages: Any) -> tuple[tuple[int, int | None], ...]:
    parts = pages.split(",") if isinstance(pages, str) else pages if isinstance(pages, Iterable) else [pages]
    spans = [_span(part) for part in islice(parts, MAX_PAGES + 1)]
    if not spans or None in spans:
        raise VisionBridgeError(
            f"pages must be numbers from 1 or rising ranges of them, such as 1-3,7,10-, not {shortened(pages)}."
        )
    return tuple(filter(None, spans))


def _span(part: object) -> tuple[int, int | None] | None:
    is_number = isinstance(part, Integral) and not isinstance(part, bool)
    if not (found := (is_number or isinstance(part, str)) and _SPAN.fullmatch(str(part))):
        return None
    first, dash, end = found.groups()
    last = int(end) if end else None if dash else int(first)
    return (int(first), last) if int(first) >= 1 and (last is None or last >= int(first)) else None
