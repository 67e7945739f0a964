"""Defaults that the commands and the library share. Importing this costs nothing, so `--help` stays quick."""

MAX_NEW_TOKENS = 2048
"""The longest answer: enough for a page of a document with its markup."""
QUESTIONS = "Describe this image.", "Read out the text in this image."
"""What the gate on answers asks about each image."""
