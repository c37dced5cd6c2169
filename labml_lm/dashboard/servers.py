"""Runs labml-app and its MongoDB on this machine's loopback address."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from .. import console
from ..errors import UserError, import_extra
from ..runs import run_folders
from ..storage import locked, write_json
from . import page
from .mirror import Mirror

HOST = "127.0.0.1"
_START_SECONDS = 60


def _free_port(wanted: int) -> int:
    """The port, if it is free. Zero asks for any."""
    try:
        with socket.create_server((HOST, wanted)) as probe:
            return probe.getsockname()[1]
    except OSError, OverflowError:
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
    # After `kill -9` nothing here runs any more, but the pipe to this small process closes.
    watch = f"import os, sys; sys.stdin.read(); os.kill({process.pid}, {signal.SIGTERM:d})"
    watcher = subprocess.Popen([sys.executable, "-IS", "-c", watch], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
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
        with watcher:
            watcher.kill()
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def serving(folder: Path, port: int) -> Iterator[tuple[str, list[subprocess.Popen[bytes]]]]:
    """Start both servers, and yield the address and their processes."""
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
        try:
            page.fetch()
        except UserError as error:
            console.say(f"{error}\n{page.what_is_missing()}")
        (folder / "db").mkdir(exist_ok=True)
        database = [mongod, "--dbpath", str(folder / "db"), "--bind_ip", HOST, "--port", str(database_port)]
        database += [] if os.name == "nt" else ["--nounixsocket"]
        app = [sys.executable, "-m", "uvicorn", f"{__package__}.app:guarded", "--host", HOST, "--port", str(port)]
        environment = {
            "MONGO_HOST": f"{HOST}:{database_port}",
            "LABML_APP_SERVER_IP": HOST,
            "LABML_APP_SERVER_PORT": str(port),
        }
        servers = [
            stack.enter_context(_server("mongod", database, database_port, folder, {})),
            stack.enter_context(_server("labml-app", app, port, folder, environment)),
        ]
        write_json(folder / "address.json", {"port": port})
        stack.callback((folder / "address.json").unlink, missing_ok=True)
        yield f"http://{HOST}:{port}", servers


def _follow(mirror: Mirror, servers: list[subprocess.Popen[bytes]]) -> None:
    """Mirror the project's runs for as long as the servers are up."""
    before: list[Path] | None = None
    reported: set[Path] = set()
    while all(server.poll() is None for server in servers):
        start, folders = time.monotonic(), run_folders()
        if before is None or set(before) - set(folders):
            with suppress(OSError):
                mirror.remove_all_but(folders)
        for folder in (before := folders):
            try:
                mirror.update(folder)
            except (UserError, OSError) as error:  # one damaged run must not hide the others
                if folder not in reported:
                    console.say(f"Cannot show {folder}: {error}")
                reported.add(folder)
        time.sleep(min(max(5 * (time.monotonic() - start), 0.5), 2))


def serve_until_stopped(folder: Path, port: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(folder, port) as (url, servers):
        print(f"The dashboard is at {url}/runs", flush=True)
        console.say(f"It shows the runs in {folder.parent}. Ctrl-C stops it.")
        _follow(Mirror(f"{url}/api/v1/default/track?", is_local=True), servers)
        raise UserError(f"A server of the dashboard stopped. Its output is in {folder}.")
