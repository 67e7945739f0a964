"""Reads captions: a Hugging Face image folder's `metadata.jsonl` or `metadata.csv`, or LLaVA's JSON."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from visionbridge.errors import VisionBridgeError

_NAMES = "metadata.jsonl", "metadata.csv"
_IMAGE_COLUMNS, _CAPTION_COLUMNS = ("file_name", "image"), ("text", "caption")


class Caption(NamedTuple):
    image: Path
    question: str
    answer: str


def read_captions(data: Path, images: Path | None, column: str | None, question: str) -> list[Caption]:
    file = _find(data)
    try:
        # UTF-16 by its mark; else UTF-8 if it is valid; else what Windows writes.
        text = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    except OSError as error:
        raise VisionBridgeError(f"Cannot read {file}: {error.strerror}.") from error
    if text.unicode_markup is None or text.contains_replacement_characters:
        raise VisionBridgeError(f"Cannot read {file} as text. Save it as UTF-8.")
    read = _json_records if file.suffix.lower() in (".json", ".jsonl") else _table_records
    captions = []
    for place, record in read(file, text.unicode_markup):
        try:
            if (caption := _caption(record, images or file.parent, column, question)) is not None:
                captions.append(caption)
        except ValueError as error:
            raise VisionBridgeError(f"{file}, {place}: {error}.") from error
    return captions


def _find(data: Path) -> Path:
    if not data.is_dir():
        return data
    found = [path for folder in (data, data / "train") if folder.is_dir() for path in sorted(folder.iterdir())]
    if len(found := [path for path in found if path.name.lower() in _NAMES]) != 1:
        problem = f"holds both {found[0].name} and {found[1].name}" if found else f"has no {' or '.join(_NAMES)}"
        raise VisionBridgeError(f"The folder {data} {problem}. Name the file of captions.")
    return found[0]


def _json_records(file: Path, text: str) -> Iterator[tuple[str, object]]:
    whole = text.lstrip().startswith("[")
    for number, line in enumerate([text] if whole else io.StringIO(text, newline=None), 1):
        try:
            records = json.loads(line) if whole else [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise VisionBridgeError(f"{file}, line {number + error.lineno - 1}: {error.msg}.") from error
        yield from ((f"entry {index}" if whole else f"line {number}", one) for index, one in enumerate(records, 1))


def _table_records(file: Path, text: str) -> Iterator[tuple[str, object]]:
    """The header is the first row that names the image column and another, with whichever delimiter shows that."""
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        header = None
        try:
            for row in rows:
                if header is None:
                    header = row if len(row) > 1 and {_plain(name) for name in row} & set(_IMAGE_COLUMNS) else None
                elif any(cell.strip() for cell in row[len(header) :]):
                    raise VisionBridgeError(f"{file}, line {rows.line_num}: it has more cells than the header.")
                elif any(cell.strip() for cell in row):
                    yield f"line {rows.line_num}", dict(zip(header, row + [""] * len(header), strict=False))
        except csv.Error as error:
            if header is not None:
                raise VisionBridgeError(f"{file}, line {rows.line_num}: a quote is misplaced ({error}).") from error
        if header is not None:
            return
    raise VisionBridgeError(f"{file} has no header with a file_name column and a column of captions.")


def _plain(name: str) -> str:
    return "_".join(name.lower().split())


def _caption(record: object, folder: Path, column: str | None, question: str) -> Caption | None:
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    fields = {_plain(name): value for name, value in record.items()}
    name = next((fields[key] for key in _IMAGE_COLUMNS if key in fields), None)
    if "conversations" in fields:
        if name is None:  # text alone teaches a projector nothing
            return None
        try:
            question, answer = (turn["value"] for turn in fields["conversations"][:2])
            question = question.replace("<image>", "").strip()
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError("its conversation does not begin with a question and an answer") from error
    else:
        wanted = [_plain(column)] if column else _CAPTION_COLUMNS
        if (key := next((key for key in wanted if key in fields), None)) is None:
            raise ValueError(f"it has no {' or '.join(wanted)}, only {', '.join(record)}. Choose with --column")
        answer = fields[key]
    if not isinstance(name, str) or not name.strip():
        raise ValueError("it names no image in file_name")
    if not isinstance(answer, str) or not answer.strip():
        raise ValueError("its caption is empty, or is not text")
    return Caption(_image(folder, name), question, "\n".join(answer.strip().splitlines()))


def _image(folder: Path, name: str) -> Path:
    """Windows writes backslashes, and macOS stores accents apart from their letters."""
    name = name.strip().replace("\\", "/")
    for spelling in name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name):
        if (folder / spelling).is_file():
            return folder / spelling
    raise ValueError(f"there is no image {folder / name}. If the images are elsewhere, pass --images")
