"""The versions of vLLM that the plugin was written for, and the error for one whose internals have moved."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from visionbridge.errors import UnavailableError, summary
from visionbridge.integrations.vllm_plugin import BUNDLE_VARIABLE

VERSIONS = "0.32 and 0.36"


@contextmanager
def using_vllm() -> Iterator[None]:
    """For code that relies on vLLM's names and signatures, which change between its releases."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        version = getattr(sys.modules.get("vllm"), "__version__", "of an unknown version")
        raise UnavailableError(
            f"vLLM {version} is not as the visionbridge plugin expects ({type(error).__name__}: {summary(error)}). "
            f"The plugin was written for vLLM {VERSIONS}. Use one of those, or unset {BUNDLE_VARIABLE}."
        ) from error
