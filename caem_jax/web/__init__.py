"""The page and the JSON API of `caem serve`. `serve` is the way in."""

import os
from typing import Any

from caem_jax import files
from caem_jax.errors import import_extra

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


def serve(
    videos: files.PathLike,
    *,
    labels: files.PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    fields: str = "",
    unit: str = "",
    encoding: str = "",
    transcribe: bool = False,
    **library: Any,
) -> None:
    """Prints the page's address, and serves it until a signal comes. It needs the `web` extra.

    Args:
        videos: The folder of videos, or a single video.
        labels: The CSV file of labels, new or existing. The default is moments.csv.
        host: The address to listen on.
        port: The port to listen on. 0 takes any that is free.
        fields: Which column of the labels holds what, as in "query=label".
        unit: The unit of the labels' times.
        encoding: The labels' encoding, where it is not UTF and the guess is wrong.
        transcribe: Starts as if the page's Transcribe button had been pressed.
        **library: Any other argument of `VideoLibrary`.

    Example:
        caem_jax.serve("videos", labels="moments.csv")
    """
    for module in ("fastapi", "uvicorn", "av"):
        import_extra(module, "web", "`caem serve`")
    from caem_jax.web import server
    from caem_jax.web.sheet import Options

    server.run(videos, labels, host, port, Options(fields, unit, encoding), library, transcribe)
