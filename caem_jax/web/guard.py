"""Decides which requests reach the routes, so that no other site or machine can read or change anything."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caem_jax.web import MAX_ADDRESS_BYTES, MAX_BODY_BYTES, MAX_PICTURE_BYTES

_COOKIE_SECONDS = 365 * 86_400  # A bookmark has no token, so it needs the cookie after the browser has closed.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def refusal(status: int, message: str) -> Response:
    return JSONResponse({"detail": message}, status)


class Guard:
    """Only requests that carry the token are served."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        request = Request(scope, receive)
        body = b""
        answer = self._check_address(request) or self._check_site(request) or self._check_access(request)
        if answer is None:
            try:
                body, answer = await _read_body(request)
            except ClientDisconnect:
                return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await (answer or self._app)(scope, receive_again, send_with_headers)

    def _check_address(self, request: Request) -> Response | None:
        if len(request.scope["path"]) + len(request.scope["query_string"]) > MAX_ADDRESS_BYTES:
            return refusal(414, f"The address is longer than the limit of {MAX_ADDRESS_BYTES >> 10} KB.")
        return None

    def _check_site(self, request: Request) -> Response | None:
        headers = request.headers
        own = [f"{scheme}://{headers.get('host')}" for scheme in ("http", "https")]
        # Pictures and videos are fetched without an Origin. A link to the page itself is harmless.
        is_link = request.scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link
        if is_foreign or headers.get("origin", own[0]) not in own:
            return refusal(403, "Requests from other sites are refused.")
        return None

    def _check_access(self, request: Request) -> Response | None:
        cookie = f"caem_token_{request.scope['server'][1]}"  # Browsers share cookies between ports.
        if request.scope["path"] == "/" and self._is_token(request.query_params.get("token", "")):
            rest = request.url.remove_query_params("token").query
            answer = RedirectResponse(f"/?{rest}" if rest else "/", 303)
            answer.set_cookie(cookie, self._token, max_age=_COOKIE_SECONDS, httponly=True, samesite="lax")
            return answer
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_token(bearer) or self._is_token(request.cookies.get(cookie, "")):
            return None
        message = "This server needs its token. Open the whole address that `caem serve` printed."
        return PlainTextResponse(message, 401) if request.scope["path"] == "/" else refusal(401, message)

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(), self._token.encode())


async def _read_body(request: Request) -> tuple[bytes, Response | None]:
    limit = MAX_PICTURE_BYTES if request.scope["path"] in ("/api/pictures", "/api/timeline") else MAX_BODY_BYTES
    too_large = b"", refusal(413, f"The request is larger than the limit of {limit >> 10:,} KB.")
    if int(request.headers.get("content-length", 0)) > limit:
        return too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            return too_large
    return bytes(body), None
