import sys

from support import assert_same_weights, run_process

import labml_lm

WITHOUT_LABML = """
import sys
from pathlib import Path
import numpy as np
sys.modules["labml"] = sys.modules["labml_helpers"] = None
from labml_lm.models.lstm import LSTM
from labml_lm.objectives import Autoregressive
from labml_lm.text.cache import Tokens
from labml_lm.text.loaders import Order, ShuffledLoader, ValidLoader
from labml_lm.training.loop import Trainer
from labml_lm.training.optimizers import AdamW
from labml_lm.training.settings import TrainingSettings
from labml_lm.training.step import Forward

tokens, model = Tokens(np.arange(999) % 7), LSTM(7, 16, 1)
loaders = ShuffledLoader(tokens, 8, 4, 0, Order()), ValidLoader(tokens, 8, 64, None, sequential=False)
optimizer = AdamW(model.parameters(), 0.03)
trainer = Trainer(Path("."), TrainingSettings(max_steps=40), Forward(model, Autoregressive()), optimizer, *loaders)
run = trainer.run({})
print(run.status, run.tokens, run.valid.loss < 0.2, len(run.metrics["loss.valid"].steps))
"""


def test_a_trainer_is_built_from_plain_values_without_labml():
    done = run_process([sys.executable, "-c", WITHOUT_LABML])
    assert done.stdout.split() == ["finished", "1280", "True", "5"], done.stderr


def test_a_compiled_run_equals_a_plain_one(config):
    """With torch's own compiler, which needs a C++ one."""
    config |= {"optimizer": "SGD", "max_steps": 4, "valid_every": 4, "precision": "float32"}
    from torch._inductor import config as inductor

    with inductor.patch({"cpp.vec_isa_ok": False}):  # vector instructions take most of the compiler's time
        compiled = labml_lm.train(config, compile=True)
    assert sys.modules["torch._dynamo"].utils.counters["inductor"]
    assert_same_weights(compiled, labml_lm.train(config), 1e-5)
