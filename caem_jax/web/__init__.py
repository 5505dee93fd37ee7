"""The page and the JSON API of `caem serve`. `server.serve` is the way in."""

import os

from caem_jax import files

MAX_BODY_BYTES = 64 * 1024
MAX_ADDRESS_BYTES = 16 * 1024
MAX_QUERY_CHARACTERS = 1_000
MAX_RESULTS = 100
MAX_CLIP_SECONDS = 30 * 60
TOKEN_VARIABLE = "CAEM_TOKEN"


def state_folder() -> files.Path:
    """For what must outlast a restart, and is no cache."""
    return files.absolute(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "caem_jax"
