"""From what a caller gives to pixels: reading, decoding, resizing and cutting into tiles."""
