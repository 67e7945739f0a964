"""Accuracy validation: any backend and precision against PyTorch, on your own images."""

from visionbridge.parity.results import Report
from visionbridge.parity.verification import verify

__all__ = ["Report", "verify"]
