"""Puts the routes, the page and the guard together, and serves them on a port until it is stopped."""

import contextlib
import contextvars
import errno
import gc
import logging
import os
import pathlib
import re
import secrets
import socket
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from caem_jax import files
from caem_jax.errors import CaemError, argument, given_at_start
from caem_jax.web import DEFAULT_LABELS, TOKEN_VARIABLE, state_folder
from caem_jax.web.guard import Guard, refusal
from caem_jax.web.routes import router
from caem_jax.web.schemas import message_of
from caem_jax.web.service import Service

_STATIC = pathlib.Path(__file__).with_name("static")


def make_app(service: Service, token: str, version: str) -> FastAPI:
    """The caller starts the service, and the app closes it."""

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = FastAPI(
        title="caem serve",
        version=version,
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own pages load scripts from the internet.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.include_router(router)
    app.add_api_route("/", lambda: FileResponse(_STATIC / "index.html"), include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC))
    for kind in (CaemError, OSError, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Guard, token=token)
    return app


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        if any(fault["type"] == "string_pattern_mismatch" for fault in error.errors()):
            return refusal(422, "This is not the id of a video. The link may be damaged, so open the video again.")
        faults = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors()[:5])
        return refusal(422, message_of(CaemError(f"The request is not valid ({faults}).")))
    return refusal(getattr(error, "http_status", 400) if isinstance(error, CaemError) else 500, message_of(error))


logger = logging.getLogger(__name__)

# What only a new start of the server can change, so that a message on the page may name it as a flag.
_GIVEN_AT_START = ("labels", "fields", "unit", "encoding", "index", "model", "encoder", "speech_encoder", "fps")

_TOKEN = re.compile(r"[\w-]{16,200}", re.ASCII)


def access_token() -> str:
    """The user's own, or else the one that is kept for this user. One that others could read is replaced."""
    if token := os.environ.get(TOKEN_VARIABLE):
        if not _TOKEN.fullmatch(token):
            raise CaemError(f"{TOKEN_VARIABLE} must hold 16 to 200 letters, digits, - or _. Set another, or unset it.")
        return token
    path = state_folder() / "token"
    token = secrets.token_urlsafe(24)
    try:
        with files.locked(path.with_name(".token.lock")):
            is_private = path.exists() and not os.stat(path).st_mode & 0o077
            if is_private and _TOKEN.fullmatch(kept := path.read_bytes().decode("latin-1").strip()):
                return kept
            files.write_bytes(path, token.encode(), private=True)
    except OSError as error:
        logger.warning("The token cannot be kept in %s (%s), so the next start has another.", path, error.strerror)
    return token


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise CaemError(
                f"Port {port} is in use, perhaps by another `caem serve`. Give another {argument('port')}, or "
                f"{argument('port', 0)} for any."
            ) from None
        raise CaemError(
            f"Cannot listen on {host}, port {port} ({error}). Check {argument('host')} and {argument('port')}."
        ) from None


def default_labels(videos: files.Path) -> files.Path:
    """The videos' folder is never written to, so from inside it the labels go beside it."""
    here = files.resolved(DEFAULT_LABELS)
    if not here.is_relative_to(videos):
        return here
    beside = videos.parent / f"{videos.name}-{DEFAULT_LABELS}"
    logger.info("Labels go to %s, beside the videos' folder. %s chooses another file.", beside, argument("labels"))
    return beside


def run(service: Service, host: str, port: int, version: str) -> None:
    """Serves until a signal comes. The page is up before the encoder is loaded."""
    for warning in service.status().warnings:
        logger.warning("%s", warning)
    token = access_token()
    with listen(host, port) as listener:
        # asyncio does this only for sockets of its own making. Without it, each answer waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            make_app(service, token, version),
            ws="none",
            log_config=None,
            log_level="error",
            proxy_headers=False,
            timeout_graceful_shutdown=3,
        )
        server = uvicorn.Server(config)
        service.start(on_failure=lambda: setattr(server, "should_exit", True))
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        print(f"Open http://{name}:{listener.getsockname()[1]}/?token={token} (Ctrl+C stops it)", flush=True)
        gc.freeze()  # Else the collector walks all of JAX's modules, which is half the time of a save in a large file.
        requests = contextvars.copy_context()
        requests.run(given_at_start.set, _GIVEN_AT_START)
        requests.run(server.run, [listener])
    if service.failure:
        raise service.failure
