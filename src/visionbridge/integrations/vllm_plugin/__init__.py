"""The vLLM plugin: `VISIONBRIDGE_BUNDLE=BUNDLE vllm serve MODEL` runs the bundle's tower in place of vLLM's.

vLLM imports this module in every process. It only logs a failure to import, and then serves with its own tower. So
nothing that can fail is imported here: that happens inside `register`, whose errors stop vLLM.
"""

import os

BUNDLE_VARIABLE = "VISIONBRIDGE_BUNDLE"


def register() -> None:
    """The entry point in the group `vllm.general_plugins`. It does nothing unless a bundle is named."""
    if os.environ.get(BUNDLE_VARIABLE):
        from visionbridge.integrations.vllm_plugin.hooks import install

        install()
