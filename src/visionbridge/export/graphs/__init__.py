"""Editing, saving and running ONNX graphs."""
