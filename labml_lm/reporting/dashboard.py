"""Runs labml-app and its MongoDB on this machine's loopback address."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from ..errors import UserError, import_extra
from ..storage import locked, write_json

HOST = "127.0.0.1"
_START_SECONDS = 60


def _free_port(wanted: int) -> int:
    """The port, if it is free. Zero asks for any."""
    try:
        with socket.create_server((HOST, wanted)) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError):
        raise UserError(
            f"Port {wanted} is in use, or not allowed. Stop what uses it, or choose another with --port."
        ) from None


@contextmanager
def _server(
    name: str, command: list[str], port: int, folder: Path, environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    log = folder / f"{name}.log"
    with log.open("wb") as output:
        # labml-app fails to start inside a git repository that has no commit, unless it cannot find it.
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=folder.anchor, env=os.environ | environment
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, port)) == 0:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise UserError(f"{name} did not start. Its output is in {log}.")
            time.sleep(0.1)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def serving(folder: Path, port: int) -> Iterator[tuple[str, list[subprocess.Popen[bytes]]]]:
    """Start both servers, and yield the address and their processes. Runs find the address in the folder."""
    if not find_spec("labml_app"):
        import_extra("labml_app", "dashboard")
    if not (mongod := shutil.which("mongod")):
        raise UserError(
            "The dashboard keeps its data in MongoDB, and `mongod` is not on the PATH. Install it, for example with "
            "`conda install -c conda-forge mongodb` or `brew install mongodb/brew/mongodb-community`."
        )
    with ExitStack() as stack:
        stack.enter_context(locked(folder, "This project's dashboard is running already."))
        port, database_port = _free_port(port), _free_port(0)
        (folder / "db").mkdir(exist_ok=True)
        database = [mongod, "--dbpath", str(folder / "db"), "--bind_ip", HOST, "--port", str(database_port)]
        database += [] if os.name == "nt" else ["--nounixsocket"]
        app = [
            sys.executable,
            "-m",
            "uvicorn",
            "--factory",
            f"{__name__}:guarded_app",
            "--host",
            HOST,
            "--port",
            str(port),
        ]
        environment = {
            "MONGO_HOST": f"{HOST}:{database_port}",
            "LABML_APP_SERVER_IP": HOST,
            "LABML_APP_SERVER_PORT": str(port),
        }
        servers = [
            stack.enter_context(_server("mongod", database, database_port, folder, {})),
            stack.enter_context(_server("labml-app", app, port, folder, environment)),
        ]
        write_json(folder / "address.json", {"url": f"http://{HOST}:{port}"})
        stack.callback((folder / "address.json").unlink, missing_ok=True)
        yield f"http://{HOST}:{port}", servers


def guarded_app() -> object:
    """labml-app, but answering only to local host names, and never with a file from outside its own folder."""
    from labml_app.flask_app import app
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.responses import Response

    async def inside_only(scope: dict, receive: object, send: object) -> None:
        climbs = ".." in scope.get("path", "").replace("\\", "/").split("/")
        await (Response(status_code=404) if climbs else app)(scope, receive, send)  # type: ignore[arg-type]

    return TrustedHostMiddleware(inside_only, allowed_hosts=[HOST, "localhost"])  # type: ignore[arg-type]


def serve_until_stopped(folder: Path, port: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with serving(folder, port) as (url, servers):
            print(f"The dashboard is at {url}/runs", flush=True)
            print("Runs that start in this project will show there. Ctrl-C stops it.", file=sys.stderr)
            while all(server.poll() is None for server in servers):
                time.sleep(0.3)
            raise UserError(f"A server of the dashboard stopped. Its output is in {folder}.")
    except KeyboardInterrupt:
        pass
