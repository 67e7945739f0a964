"""How vLLM lays out the pixels of each family, read back into what a bundle's tower takes.

A function that reads images is given the fields, the model's config and the bundle's geometry rule.
"""
