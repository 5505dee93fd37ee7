"""The index of a folder: its files on disk, and the encoding of videos into them."""
