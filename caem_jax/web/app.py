"""Puts the routes, the page and the guard together."""

import contextlib
import pathlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from caem_jax.errors import CaemError
from caem_jax.version import __version__
from caem_jax.web.errors import message_of
from caem_jax.web.guard import Guard, refusal
from caem_jax.web.routes import router
from caem_jax.web.service import Service

_STATIC = pathlib.Path(__file__).with_name("static")


def make_app(service: Service, token: str) -> FastAPI:
    """The caller starts the service, and the app closes it."""

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = FastAPI(
        title="caem serve",
        version=__version__,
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
