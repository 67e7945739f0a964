"""What a client is told of an error, over any transport."""

import shlex
from pathlib import Path

from visionbridge.errors import BackendError, VisionBridgeError
from visionbridge.progress import log

_LONGEST = 1000


def is_our_fault(error: Exception) -> bool:
    return isinstance(error, BackendError) or not isinstance(error, VisionBridgeError)


def for_client(error: Exception, bundle: Path) -> str:
    """The cause if the client can mend it, without the server's paths, which all lie in its bundle."""
    if is_our_fault(error):
        log.error("%r", error, exc_info=None if isinstance(error, VisionBridgeError) else error)
        return "The encoder failed. The service's log has the cause."
    return str(error).replace(shlex.quote(str(bundle)), "BUNDLE").replace(str(bundle), "BUNDLE")[:_LONGEST]
