"""The model families that can be exported, one to a file."""

from visionbridge.errors import VisionBridgeError
from visionbridge.export.families import idefics3, llava
from visionbridge.export.families.base import Family

FAMILIES = (idefics3.FAMILY, llava.FAMILY)


def find_family(model_type: str) -> Family:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    supported = ", ".join(name for family in FAMILIES for name in family.model_types)
    raise VisionBridgeError(f"The model family {model_type!r} is not supported. Supported families: {supported}.")
