"""A model's processor and tokenizer: loading them, reading their settings, and writing them into a bundle."""

from visionbridge.export.processors.settings import (
    filter_of,
    fixed_size,
    mean_colour,
    require_settings,
    size_of,
    unsupported,
)

__all__ = ["filter_of", "fixed_size", "mean_colour", "require_settings", "size_of", "unsupported"]
