"""What both web applications share: the socket, the request checks, errors and static files."""

import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import __version__
from ..core.errors import InputError

STATIC_DIRECTORY = Path(__file__).parent / "static"
# Not from `mimetypes`, which reads the Windows registry, where .js may be text/plain.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]
MAX_CONNECTIONS = 128  # bounds the memory of request bodies; further requests get a 503
SHUTDOWN_TIMEOUT_SECONDS = 5


class SecurityMiddleware:
    """Adds `SECURITY_HEADERS`, and refuses the requests that another web site can make a browser send.

    Args:
        loopback_only: Whether the Host header must be a loopback name, which prevents DNS rebinding.
        same_origin_only: Whether to refuse cross-origin requests, except for a link to the page.
    """

    def __init__(self, app: ASGIApp, loopback_only: bool, same_origin_only: bool) -> None:
        self.app, self.loopback_only, self.same_origin_only = app, loopback_only, same_origin_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *SECURITY_HEADERS]
            await send(message)

        violation = scope["type"] == "http" and self._find_violation(scope["path"], Headers(scope=scope))
        app = JSONResponse({"detail": violation}, 403) if violation else self.app
        await app(scope, receive, send_with_headers)

    def _find_violation(self, path: str, headers: Headers) -> str | None:
        host = headers.get("host", "")
        if self.loopback_only and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            return "the Host header must be localhost or a loopback address"
        is_same_origin = headers.get("origin", f"http://{host}") == f"http://{host}" and (
            path == "/" or headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        )
        return "cross-origin requests are refused" if self.same_origin_only and not is_same_origin else None


def is_loopback(host: str) -> bool:
    """Return whether a host name or an IP address always refers to this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def create_app(page: str, title: str, description: str = "") -> FastAPI:
    """Create an application that serves static/`page`.html at /, and reports an `InputError` as a 400."""
    # Swagger UI and ReDoc load their scripts from a CDN.
    app = FastAPI(title=title, description=description, version=__version__, docs_url=None, redoc_url=None)
    static_files = {path.name: path for path in STATIC_DIRECTORY.iterdir() if path.suffix in MEDIA_TYPES}

    @app.get("/static/{name}", include_in_schema=False)
    async def get_static_file(name: str) -> Response:
        if not (path := static_files.get(name)):
            raise HTTPException(404)
        return FileResponse(path, media_type=MEDIA_TYPES[path.suffix])

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return await get_static_file(f"{page}.html")

    @app.exception_handler(InputError)
    async def report_input_error(request: Request, error: InputError) -> Response:
        return JSONResponse({"detail": str(error)}, 400)

    @app.exception_handler(RequestValidationError)
    async def report_invalid_request(request: Request, error: RequestValidationError) -> Response:
        return JSONResponse({"detail": describe_validation_errors(error.errors())}, 400)

    return app


def describe_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format Pydantic's errors on one line, without the values."""
    return "; ".join(f"{error['loc'][-1]}: {error['msg']}" for error in errors)


def open_listener(host: str, port: int) -> socket.socket:
    """Bind a TCP socket, so that a port in use is reported before a model is loaded."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise InputError(f"cannot serve on {host}, port {port} ({cause}); choose another --port") from None
    # asyncio leaves Nagle's algorithm on for this socket, which would delay each response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket) -> str:
    """Return the URL at which this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: FastAPI) -> uvicorn.Server:
    """Create a server that logs no requests. Its `run([listener])` returns after SIGINT or SIGTERM."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws="none",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)
