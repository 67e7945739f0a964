"""What identifies a tower's weights, whichever release of PyTorch or transformers exports them."""

import hashlib

import msgspec

from visionbridge.bundle.identity import DIGITS
from visionbridge.export.sources.base import ExportSource


def digest_of(source: ExportSource) -> str:
    """Hash the weights' values and any parts' settings. Names and order are left out, since releases change them."""
    tensors = [tensor for tensor in source.module.state_dict().values() if tensor.is_floating_point()]
    digests = {hashlib.sha256(tensor.cpu().float().contiguous().numpy().data).digest() for tensor in tensors}
    settings = msgspec.json.encode(source.provenance.settings, order="sorted")
    return hashlib.sha256(b"".join([*sorted(digests), settings])).hexdigest()[:DIGITS]
