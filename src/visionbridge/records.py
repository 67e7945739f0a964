"""The types that the manifest and the geometry rules share."""

from typing import Annotated

from msgspec import Meta, Struct

# The ranges of a manifest's numbers, as in cpp/src/json.hpp. They are far above any model's, and low enough that the
# C++ runtime's products of them cannot overflow.
LARGEST_LENGTH, LARGEST_INT32, LARGEST_CEILING = 2**16, 2**31 - 1, 2**53

Positive = Annotated[int, Meta(gt=0, le=LARGEST_LENGTH)]
Count = Annotated[int, Meta(gt=0, le=2**10)]
PositiveInt32 = Annotated[int, Meta(gt=0, le=LARGEST_INT32)]
Ceiling = Annotated[int, Meta(gt=0, le=LARGEST_CEILING)]
"""A setting that is only compared with, and so may be huge to mean that there is no limit."""
Size = tuple[Positive, Positive]
"""Width, height."""
FileName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]*\Z")]
"""A name with no folder in it, so that a manifest cannot point outside its bundle."""


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """An unknown field may be a setting that changes results, so it is an error."""
