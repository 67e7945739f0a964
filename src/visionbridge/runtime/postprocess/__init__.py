"""From the tower's output to an image's embeddings: putting them in the LLM's order, and reducing their number."""
