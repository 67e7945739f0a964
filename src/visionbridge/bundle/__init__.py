"""The bundle: its manifest, probes and gates, and how it is read and written."""
