"""Listens on a port, and runs the app until it is stopped."""

import errno
import logging
import os
import re
import secrets
import socket
from collections.abc import Callable

import uvicorn

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.web import TOKEN_VARIABLE, state_folder
from caem_jax.web.app import make_app
from caem_jax.web.service import Service

logger = logging.getLogger(__name__)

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
            with files.atomic_file(path, private=True) as partial:
                partial.write_text(token)
    except OSError as error:
        logger.warning("The token cannot be kept in %s (%s), so the next start has another.", path, error.strerror)
    return token


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise CaemError(
                f"Port {port} is in use, perhaps by another `caem serve`. Give another --port, or --port=0 for any."
            ) from None
        raise CaemError(f"Cannot listen on {host}, port {port} ({error}). Check --host and --port.") from None


def serve(service: Service, host: str, port: int, announce: Callable[[str], object]) -> None:
    """Serves until a signal comes. `announce` gets the page's address, before the encoder is loaded."""
    token = access_token()
    with listen(host, port) as listener:
        # asyncio does this only for sockets of its own making. Without it, each answer waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            make_app(service, token),
            ws="none",
            log_config=None,
            log_level="error",
            proxy_headers=False,
            timeout_graceful_shutdown=3,
        )
        server = uvicorn.Server(config)
        service.start(on_failure=lambda: setattr(server, "should_exit", True))
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        announce(f"http://{name}:{listener.getsockname()[1]}/?token={token}")
        server.run([listener])
    if service.failure:
        raise service.failure
