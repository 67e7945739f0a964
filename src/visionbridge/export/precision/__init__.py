"""Lower precisions, each derived from the FP32 graph, so that they are written once for every family."""
