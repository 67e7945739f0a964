"""Finding a transformers checkpoint, and loading one half of it: the tower without the LLM, or the reverse."""
