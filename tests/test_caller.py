"""The caller's process is as it was, however a call ends."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from labml import experiment
from support import assert_same_weights, story, write

import labml_lm
from labml_lm import Every, LMConfigs, UserError, workers
from labml_lm.caller import ENDING_SIGNALS
from labml_lm.text.tokenizers import Tokenizer

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def process_state():
    return {
        "python": random.getstate(),
        "numpy": repr(np.random.get_state()) + str(np.random.get_state()[1].sum()),
        "torch": torch.get_rng_state().tolist(),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, *ENDING_SIGNALS)],
        "streams": (sys.stdout, sys.stderr),
        "directory": os.getcwd(),
        "logging": transformers.logging.get_verbosity(),
    }


def children():
    return {pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()}


def by_hand(config):
    conf = LMConfigs()
    experiment.create(name="by_hand")
    experiment.configs(conf, config)
    assert conf.model
    with experiment.start():
        return conf.run()


def test_no_call_changes_the_process(config, pretrained):
    def failing():
        with suppress(ZeroDivisionError):
            labml_lm.train(config, callbacks=[Every(2, lambda c: 1 / 0)])

    calls = {
        "train": lambda: labml_lm.train(config, dropout=0.1, stop_after_steps=3),
        "resume": labml_lm.resume,
        "failing": failing,
        "by hand": lambda: by_hand(config),
        "generate": lambda: labml_lm.load().generate("the"),
        "index": lambda: labml_lm.load().index(out="store", max_entries=99),
        "pretrained": lambda: labml_lm.load(pretrained["gpt2"].name).generate("the", max_new_tokens=2),
    }
    for name, call in calls.items():
        before = process_state()
        call()
        assert process_state() == before, name


def test_a_random_search_tries_new_values_and_unseeded_samples_differ(config):
    runs = [labml_lm.train(config, dropout=random.uniform(0, 0.5), max_steps=1) for _ in range(3)]
    assert len({run.config["dropout"] for run in runs}) == 3
    lm = labml_lm.load(runs[0])
    assert lm.generate("the").text != lm.generate("the").text


def test_a_run_does_not_depend_on_the_callers_random_state(config):
    class Noisy(LMConfigs):
        def init(self):
            self.model.head.weight.data.add_(torch.rand(1) * random.random() * np.random.rand() * torch.rand(32))

    runs = []
    for seed in (1, 2):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        runs.append(labml_lm.train(config, configs=Noisy, max_steps=1))
    assert_same_weights(*runs)


def test_a_second_run_at_the_same_time_is_refused_and_spoils_nothing(config):
    has_started, may_end = threading.Event(), threading.Event()
    hold = Every(3, lambda c: (has_started.set(), may_end.wait(60)))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(labml_lm.train, config, callbacks=[hold])
        has_started.wait(60)
        try:
            with pytest.raises(UserError, match="Another thread"):
                labml_lm.train(config)
        finally:
            may_end.set()
    with pytest.raises(UserError, match="inside another"):
        labml_lm.train(config, callbacks=[Every(3, lambda c: labml_lm.train(config))])
    assert_same_weights(first.result(), labml_lm.train(config))


@linux
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM])
def test_no_worker_and_no_temporary_file_stays(config, monkeypatch, ending, project):
    monkeypatch.setattr(workers, "SERIAL_CHARACTERS", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr(tempfile, "tempdir", str(write("tmp/kept", "").parent))
    before, seen, count_unknown = children(), set(), Tokenizer.count_unknown

    def while_tokenizing(self, ids):
        seen.update(children() - before)
        if ending:
            signal.raise_signal(ending)
        return count_unknown(self, ids)

    monkeypatch.setattr(Tokenizer, "count_unknown", while_tokenizing)
    with pytest.raises((KeyboardInterrupt, SystemExit)) if ending else nullcontext():
        lm = labml_lm.load(labml_lm.train(config, tokenizer="whitespace", max_steps=1))
        kept = lm.evaluate(text=story(9))
        assert kept.tokens
    assert seen and children() == before
    assert [path.name for path in Path("tmp").iterdir()] == ["kept"] and not list(project.rglob("*.partial"))


@linux
def test_a_worker_ends_with_a_parent_that_is_killed():
    script = "import os; from labml_lm.workers import Worker; w = Worker(list); w.call('copy'); os.kill(os.getpid(), 9)"
    # The worker has this pipe too, so it is read to its end only when both have gone.
    assert subprocess.run([sys.executable, "-c", script], stderr=subprocess.PIPE, timeout=60).stderr == b""
