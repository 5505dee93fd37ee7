"""Serving the page on which videos are searched and labelled."""

from typing import Any

from caem_jax import __version__, files
from caem_jax.errors import CaemError, argument, import_extra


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
        videos: As for `index_videos`.
        labels: The CSV file of labels, new or existing. The default is moments.csv. Models go beside it.
        host: The address to listen on. Every request needs a token: see CAEM_TOKEN.
        port: The port to listen on. 0 takes any that is free.
        fields: Which column of the labels holds what, as in "query=label".
        unit: The unit of the labels' times: "seconds", "ms", "minutes" or "frames:RATE".
        encoding: The labels' encoding, where it is not UTF and the guess is wrong.
        transcribe: Also transcribes the videos that have sound and no subtitles, as the page's Transcribe button does.
        **library: Any other argument of `VideoLibrary`.

    Example:
        caem_jax.serve("videos", labels="moments.csv")
    """
    for module in ("fastapi", "uvicorn", "av"):
        import_extra(module, "web", "`caem serve`")
    from caem_jax.readers.sheet import SheetOptions
    from caem_jax.search.library import VideoLibrary
    from caem_jax.web import server
    from caem_jax.web.service import Service

    if not host or labels == "":
        empty = argument("labels" if host else "host")
        raise CaemError(f"{empty} cannot be empty. Leave it out for its default.")
    labels = labels or server.default_labels(files.resolved(videos))
    options = SheetOptions(fields, unit, encoding)
    service = Service(videos, labels, lambda: VideoLibrary(videos, **library), library.get("model"), options)
    service.transcribes = transcribe
    server.run(service, host, port, __version__)
