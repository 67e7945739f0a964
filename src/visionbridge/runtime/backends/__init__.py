"""Backends run a bundle's tower. `open_backend` picks one, and never falls back without saying so."""

from visionbridge.runtime.backends.base import Backend, Lane
from visionbridge.runtime.backends.choice import open_backend

__all__ = ["Backend", "Lane", "open_backend"]
