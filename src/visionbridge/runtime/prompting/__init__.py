"""From embeddings and text to an LLM's inputs: token ids, positions and stitching. It needs no tower."""
