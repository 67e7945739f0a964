"""Backends run a bundle's tower. `base` has their interface, `table` lists them, and `choice` picks one."""
