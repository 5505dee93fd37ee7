"""Copies that browsers can play, which are kept in the index."""

import os
import time

from caem_jax import files
from caem_jax.search.index.store import IndexStore
from caem_jax.search.media import cut

PREVIEW_HEIGHT = 720


def playable(source: files.Path, checksum: str, store: IndexStore) -> files.Path:
    """The video itself, or else its copy, which is made if need be."""
    if cut.plays_in_browsers(source):
        return source
    copy = store.preview_file(checksum)
    with files.locked(copy.with_name(f".{copy.name}.lock")):
        if not copy.exists():
            cut.write_clip(source, copy, max_height=PREVIEW_HEIGHT)
        # Many drives keep no times of access by themselves. The date stays, since browsers cache by it.
        os.utime(copy, ns=(time.time_ns(), os.stat(copy).st_mtime_ns))
    files.make_private(copy)
    store.prune_previews()
    return copy
