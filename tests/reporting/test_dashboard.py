import base64
import contextlib
import json
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from support import as_arguments, command, run_process, write

import labml_lm
from labml_lm.reporting.dashboard import _free_port

needs_mongod = pytest.mark.skipif(not shutil.which("mongod"), reason="mongod is not on the PATH: see docs/watching.md")


@contextlib.contextmanager
def dashboard(port):
    with subprocess.Popen(command("dashboard", "--port", port), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"http://127.0.0.1:{port}" in process.stdout.readline()
            yield
        finally:
            process.terminate()
    assert process.returncode == 0


@needs_mongod
def test_a_run_shows_up_in_the_real_dashboard_and_stays(config, cli):
    port = _free_port(0)

    def ask(path, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=20) as response:
            return json.load(response)

    with dashboard(port):
        run = labml_lm.train(config, text=write("odd.txt", "<b>bold</b> " * 300))
        assert "running already" in run_process(command("dashboard")).stderr
        with pytest.raises(urllib.error.HTTPError, match="404"):
            ask("../__init__.py")
    assert _free_port(port) == port
    with dashboard(port):
        assert [listed["run_uuid"] for listed in ask("api/v1/runs/null")["runs"]] == [run.id]
        configs = {each["key"]: each["computed"] for each in ask(f"api/v1/run/{run.id}")["configs"]}
        assert (configs["d_model"], configs["optimizer.learning_rate"]) == (32, run.config["optimizer.learning_rate"])
        [series] = [
            each
            for each in ask(f"api/v1/metrics/{run.id}", {"get_all": True})["series"]
            if each["name"] == "loss.valid"
        ]
        assert np.frombuffer(base64.b64decode(series["value"]), np.float32) == pytest.approx(
            run.metrics["loss.valid"].values
        )
        output = json.dumps(ask(f"api/v1/logs/stdout/{run.id}", {"page": -1}))
        assert "&lt;b&gt;bold" in output
        assert "<b>" not in output


@needs_mongod
def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_process(command("dashboard", "--port", taken.getsockname()[1]))
    assert (result.returncode, "--port" in result.stderr) == (2, True)


def test_without_mongod_it_says_what_to_do():
    result = run_process(command("dashboard"), {"PATH": str(Path.cwd())})
    assert (result.returncode, "conda-forge mongodb" in result.stderr) == (2, True)


def test_a_server_that_never_answers_does_not_keep_the_process_alive(config):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        write(
            ".labml.yaml",
            f"app_url: http://127.0.0.1:{silent.getsockname()[1]}/api/v1/default\napp_open_browser: false\n",
        )
        assert run_process(command("train", *as_arguments(config))).returncode == 0
        silent.settimeout(1)
        with silent.accept()[0] as connection:
            assert connection.recv(100).startswith(b"POST /api/v1/default/track")


def test_by_default_training_opens_no_connection(config):
    events, is_watching = [], [True]
    sys.addaudithook(
        lambda event, _: is_watching and event in ("socket.connect", "socket.getaddrinfo") and events.append(event)
    )
    labml_lm.train(config)
    is_watching.clear()
    assert events == []
