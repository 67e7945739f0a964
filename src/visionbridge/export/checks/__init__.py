"""The PyTorch reference, and the gates and layer probes that an export is held to."""
