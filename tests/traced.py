"""Spares a test of export's later steps the seconds that tracing takes."""

import shutil

from visionbridge.bundle.folder import Bundle
from visionbridge.export import pipeline


def reuse_graph(patch, bundle):
    """Exports then take this bundle's FP32 graph, which must be of the same model."""
    manifest = Bundle.open(bundle).manifest

    def copied(source, folder):
        for file in bundle.glob("fp32.*"):
            shutil.copy(file, folder)
        return manifest.variants["fp32"], manifest.output, list(manifest.taps)

    patch.setattr(pipeline, "_trace", copied)
