"""labml-app 0.5.14 as we serve it. Only the server's process imports this, since labml-app connects as it loads."""

import asyncio
import mimetypes
from types import SimpleNamespace
from typing import Any

from labml_app.db import run, status
from labml_app.flask_app import STATIC_PATH, app, handlers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from . import page
from .mirror import LOOPBACK_NAMES

_missing = page.what_is_missing()
_files = {} if _missing else page.local_files()
_index = page.without_cdns((STATIC_PATH / "index.html").read_text(encoding="utf-8"))
_update_run, _update_status = run.Run.update_run, status.Status.update_time_status


def _responder(path: str) -> Any:
    if ".." in path.replace("\\", "/").split("/"):  # labml-app would send a file from outside its folder
        return Response(status_code=404)
    if path in _files:
        return Response(_files[path], media_type=mimetypes.guess_type(path)[0])
    if path.startswith(("/api/", "/js/", "/css/", "/images/", "/favicon", "/site.")):
        return app
    return PlainTextResponse(_missing, 503) if _missing else HTMLResponse(_index)


async def _serve(scope: Scope, receive: Receive, send: Send) -> None:
    await (_responder(scope["path"]) if scope["type"] == "http" else app)(scope, receive, send)


# labml-app dates a run by when its data arrived, which for an earlier run is far from the truth.
def _update_run_with_its_start(self: Any, packet: dict[str, Any]) -> None:
    self.start_time = packet.get("start_time", self.start_time)
    _update_run(self, packet)


def _update_status_with_its_end(self: Any, packet: dict[str, Any]) -> None:
    _update_status(self, packet)
    if "end_time" in packet:
        self.last_updated_time = packet["end_time"]
        self.save()


run.Run.update_run, status.Status.update_time_status = _update_run_with_its_start, _update_status_with_its_end
handlers.asyncio = SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0))  # it holds each answer back for 3 s
guarded = TrustedHostMiddleware(_serve, allowed_hosts=LOOPBACK_NAMES)
