"""Who may ask, and how much: checked before a request reaches any route."""

import asyncio
import ipaddress
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 2**20
MAX_OPEN_REQUESTS = 1024
SECONDS_FOR_A_BODY = 30
# These hold nothing of the model, and a browser cannot add a key to them. /health says little without one.
PUBLIC_PATHS, PUBLIC_PREFIXES = ("/", "/docs", "/openapi.json", "/health"), ("/page/", "/docs-assets/")
_POLICY = "default-src 'self'; base-uri 'none'; frame-ancestors 'none'; form-action 'none'; img-src * data:"
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refusal(status: int, message: str) -> JSONResponse:
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(status)
    return JSONResponse({"error": message}, status, headers)


@dataclass
class Guard:
    app: ASGIApp
    key: str | None
    open_requests: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        inline = "; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'" * (scope["path"] == "/docs")

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = (b"content-security-policy", (_POLICY + inline).encode())
                message["headers"] = [*message["headers"], *_HEADERS, policy]
            await send(message)

        self.open_requests += 1
        try:
            body = self._refusal(scope, Headers(scope=scope)) or await _read_body(receive)
            if isinstance(body, JSONResponse):
                await body(scope, receive, send_guarded)
                return
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self.app(scope, replay, send_guarded)
        finally:
            self.open_requests -= 1

    def _refusal(self, scope: Scope, headers: Headers) -> JSONResponse | None:
        host, path, origin = headers.get("host", ""), scope["path"], headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        is_public = path in PUBLIC_PATHS or path.startswith(PUBLIC_PREFIXES)
        # Another site can point a name of its own at 127.0.0.1, and would then count as this origin.
        if self.key is None and not is_loopback(name):
            return refusal(403, "Without an API key, this server answers only as localhost or 127.0.0.1.")
        from_elsewhere = headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and not is_public
        if from_elsewhere or (origin is not None and origin.partition("://")[2].lower() != host.lower()):
            return refusal(403, "Another site's page may not use this server. Call it from that site's own backend.")
        given = headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]
        scope["is_trusted"] = self.key is None or secrets.compare_digest(given.encode(), self.key.encode())
        if not (scope["is_trusted"] or is_public):
            return refusal(401, "Send the API key as: Authorization: Bearer KEY")
        if self.open_requests > MAX_OPEN_REQUESTS:
            return refusal(503, "The server is overloaded. Try again shortly.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _too_large()
        if scope["method"] == "POST" and not headers.get("content-type", "").lower().startswith("application/json"):
            return refusal(415, "Send JSON, with the header Content-Type: application/json")
        return None


async def _read_body(receive: Receive) -> bytes | JSONResponse:
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(SECONDS_FOR_A_BODY):
            while more:
                message = await receive()
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > MAX_BODY_BYTES:
                    return _too_large()
    except TimeoutError:
        return refusal(408, f"The body must arrive within {SECONDS_FOR_A_BODY} seconds.")
    return bytes(body)


def _too_large() -> JSONResponse:
    return refusal(413, f"A body may have {MAX_BODY_BYTES:,} bytes. Send less at a time.")
