"""An index of made-up rows, on which search and the page are timed."""

import os

import numpy as np

from caem_jax import files
from caem_jax.search.index.location import open_index
from caem_jax.search.index.store import FileEntry, IndexStore
from caem_jax.search.index.video_files import stamp_of


def add_random_rows(store: IndexStore, key: str, seconds: int, width: int) -> None:
    rows = np.random.default_rng(int(key, 16)).random((seconds, width), np.float32) - 0.5
    store.add(key, [rows], float(seconds))


def make_up_index(folder: files.Path, index: files.Path, encoder: str, videos: int, seconds: int) -> None:
    """Empty files stand for the videos. The index holds random rows for them, so they are never decoded."""
    store, extractor = open_index(index, encoder, 1.0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(videos):
        file = folder / f"{number}.mp4"
        file.touch()
        checksum = files.digest(number) * 4
        add_random_rows(store, checksum, seconds, extractor.width)
        store.record(os.path.realpath(folder), {file.name: FileEntry(stamp_of(file), checksum, None)})
