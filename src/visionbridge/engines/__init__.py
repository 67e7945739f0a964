"""TensorRT: finding it, and building and loading engines."""
