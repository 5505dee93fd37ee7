"""Listens on a port, and runs the app until it is stopped."""

import errno
import os
import re
import secrets
import socket
from collections.abc import Callable

import uvicorn

from caem_jax.errors import CaemError
from caem_jax.web import TOKEN_VARIABLE
from caem_jax.web.app import make_app
from caem_jax.web.guard import is_loopback
from caem_jax.web.service import Service


def token_for(host: str) -> str | None:
    """The user's own token, or else a new one for any address but loopback."""
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        return None if is_loopback(host) else secrets.token_urlsafe(24)
    if not re.fullmatch(r"[\w-]{16,200}", token, re.ASCII):
        raise CaemError(f"{TOKEN_VARIABLE} must hold 16 to 200 letters, digits, - or _. Set another, or unset it.")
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
    token = token_for(host)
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
        address = f"http://{name}:{listener.getsockname()[1]}/"
        announce(f"{address}?token={token}" if token else address)
        server.run([listener])
    if service.failure:
        raise service.failure
