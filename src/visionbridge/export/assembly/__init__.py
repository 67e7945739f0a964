"""A tower from separate parts: a vision encoder, a projector's file and an LLM."""
