"""The `serve` command."""

import contextlib
import logging

from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.commands.search import define_library, open_library
from caem_jax.errors import CaemError, Terminated, import_extra
from caem_jax.web import TOKEN_VARIABLE

logger = logging.getLogger(__name__)


def define(parser: Parser) -> None:
    define_library(parser)
    parser.text("labels", "The CSV file of labels, new or existing. Models go into a folder beside it.", "moments.csv")
    parser.integer("port", "The port to listen on. 0 takes any that is free.", 8000, least=0)
    parser.text("host", f"The address to listen on. Any but loopback needs a token: see {TOKEN_VARIABLE}.", "127.0.0.1")


def run(args: Arguments) -> None:
    flags = args.flags
    for module in ("fastapi", "uvicorn", "av"):
        import_extra(module, "web", "`caem serve`")
    if not flags.host or not flags.labels:
        raise CaemError("--host and --labels cannot be empty. Leave them out for their defaults.")
    process.start_jax()
    from caem_jax.web.server import serve
    from caem_jax.web.service import Service

    service = Service(flags.videos, flags.labels, lambda: open_library(args), flags.model)
    if reason := service.labels.why_read_only():
        logger.warning("%s", reason)
    with contextlib.suppress(KeyboardInterrupt, Terminated):  # A signal is how a server ends.
        serve(service, flags.host, flags.port, lambda address: print(f"Open {address} (Ctrl+C stops it)", flush=True))
