"""The path that stays on the GPU: decoding, resizing, the tower and its rows. It is built on CuPy."""
