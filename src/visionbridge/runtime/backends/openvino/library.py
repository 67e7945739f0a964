"""Imports OpenVINO with its telemetry off."""

import sys
import threading
from types import ModuleType

from visionbridge.environment import require

_TELEMETRY = "openvino_telemetry"
_IMPORTING = threading.Lock()


def require_installed() -> None:
    require("The openvino backend", "openvino")


def import_openvino() -> ModuleType:
    """OpenVINO reports each import to its makers, unless it cannot import their package, and then it uses a stub."""
    require_installed()
    with _IMPORTING:
        is_hidden = _TELEMETRY not in sys.modules
        if is_hidden:
            sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
        try:
            import openvino
        finally:
            if is_hidden:
                del sys.modules[_TELEMETRY]
    return openvino
