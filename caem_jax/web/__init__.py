"""The page and the JSON API of `caem serve`. `server.py` puts them together."""

import os

from caem_jax import files

DEFAULT_LABELS = "moments.csv"
MAX_BODY_BYTES = 64 * 1024
MAX_PICTURE_BYTES = 32 * 1024 * 1024
MAX_ADDRESS_BYTES = 16 * 1024
MAX_QUERY_CHARACTERS = 1_000
MAX_RESULTS = 100_000
MAX_CLIP_SECONDS = 30 * 60
TOKEN_VARIABLE = "CAEM_TOKEN"


def state_folder() -> files.Path:
    """For what must outlast a restart, and is no cache."""
    return files.absolute(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "caem_jax"
