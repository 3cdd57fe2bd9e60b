"""The dashboard's HTTP routes."""

from __future__ import annotations

import asyncio
import math
import re
import time
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Awaitable, Callable

from aiohttp import web

from gossipfl.errors import GossipError
from gossipfl.observe.dashboard import access, prometheus
from gossipfl.observe.dashboard.listener import Listener
from gossipfl.observe.dashboard.rows import Source, by_name, usual_layout
from gossipfl.observe.dashboard.stored import StoredRun
from gossipfl.observe.dashboard.view import View
from gossipfl.observe.logs import printable
from gossipfl.protocol.messages import Catalogue
from gossipfl.store.history import read_version

_REFRESH_SECONDS = 1.0
_REFRESH_SECONDS_PER_ROW = 0.01  # so that refreshing takes a fixed share of time in a large fleet
_PAGE_SECONDS = 2.0  # it asks every second
_VERSION_PATH = re.compile(r"/versions/([0-9a-f]{64})\.safetensors")
_CHUNK_BYTES = 2**20
_STALL_SECONDS = 60.0  # a download holds a copy of the model
_PAGE = Path(__file__).with_name("page")
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class DashboardConfig:
    """Where the dashboard listens, and where its token is kept."""

    fleet: str
    host: str
    port: int | None
    token_file: Path | None
    folder: Path  # the local state folder; a token is made there, if one is needed and no file is named
    address: str = "127.0.0.1"  # the one to show, if it listens on all


class Dashboard:
    """Serves the page, its JSON, Prometheus metrics, health probes and the model."""

    def __init__(
        self, settings: DashboardConfig, source: Source, on_error: Callable[[Exception], None]
    ) -> None:
        self.url = ""
        self.token = ""
        self.token_file = settings.token_file
        self._settings = settings
        self._source = source
        self._on_error = on_error
        self._exporter = prometheus.Exporter(settings.fleet, source)
        self._view = View(settings.fleet, source.own_id)
        self._files = {
            f"/{path.relative_to(_PAGE)}": path for path in _PAGE.rglob("*") if path.suffix in _CONTENT_TYPES
        }
        self._files["/"] = self._files.pop("/index.html")
        self._downloading = False
        self._stored = StoredRun(settings.folder)
        self._asked_at = -math.inf

    async def start(self) -> None:
        """Raises UsageError, and then needs no `close`."""
        settings = self._settings
        listener = self._listener = Listener(settings.host, settings.port)
        try:
            if self.token_file:
                self.token = access.read_token(self.token_file)
            elif not listener.local:
                self.token_file = settings.folder / access.TOKEN_FILE
                self.token = access.read_or_make_token(self.token_file)
            await listener.serve(self._answer)
        except BaseException:
            await listener.close()
            raise
        host = settings.address if listener.host in ("0.0.0.0", "::") else listener.host
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.port}/"

    async def refresh(self) -> None:
        await self._update()
        await asyncio.sleep(max(_REFRESH_SECONDS, len(self._source.rows()) * _REFRESH_SECONDS_PER_ROW))

    async def show_the_end(self) -> None:
        """For a node that is about to exit: a page that is open gets the time to ask once more."""
        await self._update()
        if time.monotonic() - self._asked_at < _PAGE_SECONDS:
            await asyncio.sleep(_PAGE_SECONDS)

    async def _update(self) -> None:
        source = self._source
        await asyncio.get_running_loop().run_in_executor(None, self._stored.refresh)
        self._view.update(time.monotonic(), source.rows(), source.problems(), source.histories())
        self._view.show_versions(self._catalogue(), self._stored)

    def _catalogue(self) -> Catalogue:
        """An observer's folder may hold another run than the fleet's."""
        local = self._source.own_id or not self._source.rows()
        return self._source.catalogue() or (self._stored.catalogue if local else Catalogue())

    async def _version(self, sha256: str) -> bytes:
        version = next((each for each in self._catalogue().versions if each.sha256 == sha256), None)
        if version is None:
            raise web.HTTPNotFound(text="There is no such version.\n")
        if sha256 in self._stored.catalogue.stored:
            return await asyncio.get_running_loop().run_in_executor(
                None, read_version, self._settings.folder, version
            )
        return await self._source.version(version)

    async def _model(self) -> bytes:
        current = self._catalogue().current
        if current and not any(
            row.live and row.member.layout for row in usual_layout(by_name(self._source.rows())).values()
        ):
            return await self._version(current)
        return await self._source.model()

    async def close(self) -> None:
        await self._listener.close()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except web.HTTPException as refusal:
            refusal.headers.update(_HEADERS)
            raise
        except Exception as error:
            self._on_error(error)
            raise web.HTTPInternalServerError(headers=_HEADERS) from None

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ("GET", "HEAD"))
        if request.path == "/healthz":
            return _response(b"ok\n")
        if request.path == "/readyz":
            reason = self._source.not_ready_reason()
            status = HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK
            return _response(f"{reason or 'ok'}\n".encode(), status=status)
        if request.path in self._files:  # they say nothing about the fleet, and must ask for the token
            file = self._files[request.path]
            return _response(file.read_bytes(), f"{_CONTENT_TYPES[file.suffix]}; charset=utf-8")
        access.check(request, self.token)
        if request.path == "/api/fleet":
            self._asked_at = time.monotonic()
            return _response(self._view.overview(time.monotonic()), "application/json")
        if request.path == "/api/curves":
            return _response(self._view.curves(time.monotonic()), "application/json")
        if request.path == "/model.safetensors" and request.method == "GET":
            return await self._download(request, self._model)
        if (named := _VERSION_PATH.fullmatch(request.path)) and request.method == "GET":
            return await self._download(request, partial(self._version, named[1]))
        if request.path == "/api/versions":
            return _response(self._view.versions(), "application/json")
        if request.path == "/metrics":
            return _response(self._exporter.text(), prometheus.CONTENT_TYPE)
        raise web.HTTPNotFound

    async def _download(
        self, request: web.BaseRequest, fetch: Callable[[], Awaitable[bytes]]
    ) -> web.StreamResponse:
        if self._downloading:
            raise web.HTTPServiceUnavailable(text="Another download is under way. Try again after it.\n")
        self._downloading = True
        try:
            return await _send_model(request, await fetch())
        except GossipError as error:
            raise web.HTTPServiceUnavailable(text=f"{printable(str(error))}\n") from None
        finally:
            self._downloading = False


async def _send_model(request: web.BaseRequest, data: bytes) -> web.StreamResponse:
    """In pieces, or the socket's buffer would become a second copy."""
    response = web.StreamResponse(headers={**_HEADERS, "Content-Disposition": "attachment"})
    response.content_type, response.content_length = "application/octet-stream", len(data)
    try:
        await response.prepare(request)
        for start in range(0, len(data), _CHUNK_BYTES):
            await asyncio.wait_for(response.write(data[start : start + _CHUNK_BYTES]), _STALL_SECONDS)
    except (ConnectionError, asyncio.TimeoutError):
        if request.transport:
            request.transport.abort()
    return response


def _response(body: bytes, kind: str = "text/plain; charset=utf-8", status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, headers={**_HEADERS, "Content-Type": kind})
