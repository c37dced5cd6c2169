"""Against the real labml-app, its MongoDB and a browser."""

import base64
import contextlib
import html
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import ROOT, TINY, as_arguments, command, run_process, story, write

import labml_lm
from labml_lm import UserError
from labml_lm.dashboard import page
from labml_lm.dashboard.servers import _free_port

needs_mongod = pytest.mark.skipif(not shutil.which("mongod"), reason="mongod is not on the PATH: see docs/watching.md")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class Dashboard:
    def __init__(self, folder, port):
        self.folder, self.port, self.url = folder, port, f"http://127.0.0.1:{port}"

    @contextlib.contextmanager
    def running(self, **environment):
        arguments = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": self.folder}
        with subprocess.Popen(
            command("dashboard", "--port", self.port), env=os.environ | environment, **arguments
        ) as process:
            try:
                assert self.url in process.stdout.readline()
                yield self
            finally:
                process.terminate()
                self.said = process.stderr.read()
        assert process.returncode == 0 and _free_port(self.port) == self.port

    def ask(self, path, body=None, method=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/api/v1/{path}", data, headers, method=method)
        with urllib.request.urlopen(request, timeout=20) as response:
            return json.load(response)

    def listed(self):
        return {each["run_uuid"]: each for each in self.ask("runs/null")["runs"]}

    def curve(self, run, name):
        [series] = [each for each in self.ask(f"metrics/{run.id}", {"get_all": True})["series"] if each["name"] == name]
        return [np.frombuffer(base64.b64decode(series[part]), np.float32).tolist() for part in ("step", "value")]

    def shows(self, run, status, words=""):
        """Waits until it has the run's status, curves and output as the disk has them."""

        def check():
            entry = self.listed()[run.id]
            assert entry["run_status"]["status"] == status and words in entry["comment"]
            for name in {"loss.train", "loss.valid"} & run.metrics.keys():
                steps, values = run.metrics[name]
                assert self.curve(run, name) == [steps, pytest.approx(values)]
            output = "".join(self.ask(f"logs/stdout/{run.id}", {"page": -2})["pages"].values())
            assert output == "".join(html.escape(file.read_text(), False) for file in run.path.glob("output.txt"))

        soon(check)

    @contextlib.contextmanager
    def in_browser(self):
        """A tab with no network but this machine."""
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[offline, "--disable-quic"])
            yield browser.new_page(base_url=self.url, viewport={"width": 1000, "height": 2000})


def soon(check):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        with contextlib.suppress(AssertionError, KeyError, ValueError, urllib.error.HTTPError):
            return check()
        time.sleep(0.1)
    return check()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A dashboard, in a project that had runs before it started."""
    dashboard = Dashboard(tmp_path_factory.mktemp("project"), _free_port(0))
    with contextlib.chdir(dashboard.folder):
        text = write("odd.txt", "<b>bold</b> " * 300)
        dashboard.earlier = labml_lm.train(TINY, text=text, max_steps=30, dropout=0.125, sample_length=30)
        old = shutil.copytree(ROOT / "tests/data/format_1/run", "logs/old/0123456789abcdef")
        dashboard.old = labml_lm.find_run(old)
        write("logs/damaged/0000000000/config.json", "{")
        write("logs/damaged/0000000000/status.json", "{")
    with dashboard.running():
        yield dashboard
    assert dashboard.said.count("Cannot show") == 1


@pytest.fixture
def dashboard(served, monkeypatch):
    monkeypatch.chdir(served.folder)
    return served


@needs_mongod
def test_earlier_runs_are_shown_with_their_own_dates_and_settings(dashboard):
    dashboard.shows(run := dashboard.earlier, "completed", "dropout=0.125")
    dashboard.shows(dashboard.old, "interrupted", "paused")
    entry = dashboard.listed()[run.id]
    assert (entry["name"], entry["start_time"]) == (f"odd {run.id[:8]}", run.stored["started_at"])
    configs = {each["key"]: each["computed"] for each in dashboard.ask(f"run/{run.id}")["configs"]}
    assert run.config.items() <= configs.items()


@needs_mongod
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
def test_a_browser_with_no_network_finds_an_earlier_runs_curves_and_samples(dashboard):
    dashboard.shows(run := dashboard.earlier, "completed")

    def is_listed():
        assert f"odd {run.id[:8]}" in (listing := tab.content()) and "dropout=0.125" in listing

    def is_shown():
        opened = tab.content()
        assert len(re.findall(r'<path class="smoothed-line[^>]* d="M[^"C]+(?:C[^"C]+){4}', opened)) >= 4
        assert all(word in opened for word in ("loss.valid", "accuracy.valid", ">dropout<", "&lt;b&gt;bold&lt;/b&gt;"))
        assert "<b>bold" not in opened and "Default configurations" not in opened

    with dashboard.in_browser() as tab:
        for path, check in (("/runs", is_listed), (f"/run/{run.id}", is_shown)):
            tab.goto(path)
            soon(check)


@needs_mongod
def test_a_run_is_followed_through_a_pause_a_failure_a_kill_and_a_resume(dashboard, config):
    run = labml_lm.train(config, stop_after_steps=3, log_every=1)
    dashboard.shows(run, "interrupted", "paused at step 3")
    dashboard.ask(f"run/{run.id}", {"note": "my own words"})

    class Failing(labml_lm.LMConfigs):
        def other_metrics(self, output, target):
            if self.progress.steps == 10 and self.max_steps == 12:  # past the checkpoint of step 6
                dashboard.shows(run, "in progress")
                raise OverflowError("too <much>")

    with pytest.raises(OverflowError):
        labml_lm.resume(run, configs=Failing, stop_after_steps=None)
    dashboard.shows(run, "crashed", "failed at step 10: OverflowError: too <much>")
    status = run.path / "status.json"
    write(status, json.dumps(json.loads(status.read_text()) | {"status": "running", "reason": None}))
    dashboard.shows(run, "crashed", "killed")
    labml_lm.resume(run, configs=Failing, max_steps=20)
    dashboard.shows(run, "completed")
    assert len(dashboard.curve(run, "loss.train")[0]) == 20
    assert dashboard.ask(f"run/{run.id}")["note"] == "my own words"
    shutil.rmtree(run.path)

    def is_gone():
        assert run.id not in dashboard.listed()

    soon(is_gone)


@needs_mongod
@pytest.mark.parametrize("is_elsewhere", [True, False])
def test_app_url_gets_a_run_once(dashboard, config, project, monkeypatch, is_elsewhere):
    monkeypatch.chdir(project if is_elsewhere else dashboard.folder)
    marker = write(".labml.yaml", f"app_url: {dashboard.url}/api/v1/default\napp_open_browser: false\n")
    try:
        dashboard.shows(labml_lm.train(config), "completed")
    finally:
        marker.unlink()


@needs_mongod
def test_it_runs_once_and_answers_only_for_its_own_host_and_files(dashboard):
    assert "running already" in run_process(command("dashboard")).stderr
    with pytest.raises(urllib.error.HTTPError, match="404"):
        dashboard.ask("../../../__init__.py")
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(urllib.request.Request(dashboard.url, headers={"Host": "example.org"}))


@needs_mongod
def test_it_catches_up_after_a_stop_and_says_if_its_scripts_are_missing(config, project):
    dashboard, run = Dashboard(project, _free_port(0)), labml_lm.train(config, stop_after_steps=5)
    offline = {"XDG_CACHE_HOME": str(project / "empty"), "https_proxy": f"http://127.0.0.1:{_free_port(0)}"}
    with dashboard.running(**offline, no_proxy=""):
        dashboard.shows(run, "interrupted")
        with pytest.raises(urllib.error.HTTPError, match="503") as answer:
            urllib.request.urlopen(dashboard.url + "/runs")
        told = answer.value.read().decode()
    assert all("are missing" in text and "d3-6.7.0.tgz" in text for text in (told, dashboard.said))
    labml_lm.resume(run, stop_after_steps=None)
    arguments = {"stdout": subprocess.PIPE, "env": os.environ | offline | {"no_proxy": ""}}
    with subprocess.Popen(command("dashboard", "--port", dashboard.port), **arguments) as process:
        try:
            process.stdout.readline()
            dashboard.shows(run, "completed")
        finally:
            process.kill()

    def has_left_no_server():
        assert _free_port(dashboard.port) and not (project / "logs/.dashboard/db/mongod.lock").read_bytes()

    soon(has_left_no_server)


def test_a_download_with_another_checksum_is_refused(project, monkeypatch):
    monkeypatch.setattr(page, "user_cache", lambda: project / "cache")
    monkeypatch.setattr(page, "_REGISTRY", project.as_uri())
    write("bootstrap/-/bootstrap-5.0.0-beta2.tgz", story())
    with pytest.raises(UserError, match="wrong checksum"):
        page.fetch()
    assert not (project / "cache").exists()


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
            assert connection.recv(100).startswith(b"GET /api/v1/run/")


def test_by_default_training_opens_no_connection(config):
    events, is_watching = [], [True]
    sys.addaudithook(
        lambda event, _: is_watching and event in ("socket.connect", "socket.getaddrinfo") and events.append(event)
    )
    labml_lm.train(config)
    is_watching.clear()
    assert events == []
