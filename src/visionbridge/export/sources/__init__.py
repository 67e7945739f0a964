"""What is exported: a checkpoint, a user's own modules, or a separate encoder, projector and LLM."""
