"""The types that the manifest and the geometry rules share."""

from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(gt=0)]
Size = tuple[Positive, Positive]
"""Width, height."""
FileName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]*\Z")]
"""A name with no folder in it, so that a manifest cannot point outside its bundle."""


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """An unknown field may be a setting that changes results, so it is an error."""
