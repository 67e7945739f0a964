"""OpenAI's chat completions, answered by an LLM in this process or relayed to a vLLM server."""
