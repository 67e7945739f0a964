"""The encoder as a service: over HTTP, in Triton and on Ray. Each module imports its own stack."""
