"""The `serve` command."""

import contextlib
import logging

from caem_jax import files
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.commands.search import define_library, open_library
from caem_jax.errors import CaemError, Terminated, import_extra
from caem_jax.web import TOKEN_VARIABLE

logger = logging.getLogger(__name__)

DEFAULT_LABELS = "moments.csv"


def define(parser: Parser) -> None:
    define_library(parser)
    parser.text("labels", f"The CSV file of labels, new or existing. By default {DEFAULT_LABELS}. Models go beside it.")
    parser.text("fields", "Which column of the labels holds what, as in query=label.", "")
    parser.text("unit", "The unit of the labels' times: seconds, ms, minutes or frames:RATE.", "")
    parser.encoding()
    parser.integer("port", "The port to listen on. 0 takes any that is free.", 8000, least=0)
    parser.text("host", f"The address to listen on. Every request needs a token: see {TOKEN_VARIABLE}.", "127.0.0.1")


def run(args: Arguments) -> None:
    flags = args.flags
    for module in ("fastapi", "uvicorn", "av"):
        import_extra(module, "web", "`caem serve`")
    if not flags.host or flags.labels == "":
        raise CaemError("--host and --labels cannot be empty. Leave them out for their defaults.")
    process.start_jax()
    from caem_jax.web.server import serve
    from caem_jax.web.service import Service
    from caem_jax.web.sheet import Options

    labels = flags.labels or _default_labels(files.resolved(flags.videos))
    options = Options(flags.fields, flags.unit, flags.encoding)
    service = Service(flags.videos, labels, lambda: open_library(args), flags.model, options)
    for warning in service.status().warnings:
        logger.warning("%s", warning)
    with contextlib.suppress(KeyboardInterrupt, Terminated):  # A signal is how a server ends.
        serve(service, flags.host, flags.port, lambda address: print(f"Open {address} (Ctrl+C stops it)", flush=True))


def _default_labels(videos: files.Path) -> files.Path:
    """The videos' folder is never written to, so from inside it the labels go beside it."""
    here = files.resolved(DEFAULT_LABELS)
    if not here.is_relative_to(videos):
        return here
    beside = videos.parent / f"{videos.name}-{DEFAULT_LABELS}"
    logger.info("Labels go to %s, beside the videos' folder. --labels chooses another file.", beside)
    return beside
