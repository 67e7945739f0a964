"""Adapters between the runtime and other stacks, one to a file. Each imports its own stack."""
