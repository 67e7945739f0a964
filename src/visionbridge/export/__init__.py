"""From a PyTorch model to a bundle that has passed its gates."""

from visionbridge.environment import require

require("Export", "export", "cpu")

from visionbridge.export.precision.calibration_files import CalibrationFiles  # noqa: E402
from visionbridge.export.sources.models import export_model, load_tower_module  # noqa: E402
from visionbridge.export.sources.modules import export_modules, export_projector  # noqa: E402
from visionbridge.export.sources.parts import export_parts  # noqa: E402

__all__ = [
    "CalibrationFiles",
    "export_model",
    "export_modules",
    "export_parts",
    "export_projector",
    "load_tower_module",
]
