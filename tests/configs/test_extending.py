import importlib.util
import math
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from labml import experiment, logger, tracker
from labml.configs import option
from labml_helpers.metrics.simple_state import SimpleStateModule
from support import assert_same_weights, weights, write
from torch import nn

import labml_lm
from labml_lm import Every, LMConfigs, UserError
from labml_lm.models.lstm import LSTM


class Bigram(nn.Module):
    def __init__(self, n_tokens):
        super().__init__()
        self.embedding, self.head = nn.Embedding(n_tokens, 16), nn.Linear(16, n_tokens)

    def forward(self, data):
        return self.head(self.embedding(data)), None


class Configs(LMConfigs):
    model: Bigram


@option(Configs.model)
def bigram(c):
    return Bigram(c.n_tokens)


def test_annotations_may_name_types_that_are_not_defined_at_run_time(config):
    class Annotated(LMConfigs):
        teacher: Unimported = None  # noqa: F821
        width: int = 4

    @option(Annotated.feed_forward)
    def narrow(c: Unimported):  # noqa: F821
        def make(layer: Unimported):  # noqa: F821
            return nn.Sequential(nn.Linear(c.d_model, c.width), nn.Linear(c.width, c.d_model))

        return make

    run = labml_lm.train(config, configs=Annotated, feed_forward="narrow", width="6", teacher=object(), max_steps=1)
    assert weights(run)["model.blocks.0.feed_forward.0.weight"].shape == (6, 32)


def test_the_users_model_trains_moves_and_does_all_that_ours_does(config):
    conf = Configs()
    experiment.create(name="mine")
    experiment.configs(conf, config)
    with experiment.start():
        run = conf.run()
    assert set(weights(run)) == {"model.embedding.weight", "model.head.weight", "model.head.bias"}
    assert (run.path.parent, run.config["optimizer.optimizer"]) == (Path("logs/mine").resolve(), "AdamW")
    moved = shutil.move(run.path, "moved")
    with pytest.raises(UserError, match=r"model from your own code.*--user-module"):
        labml_lm.load(moved)
    lm = labml_lm.load(moved, configs=Configs, checkpoint="last")
    assert lm.evaluate().loss == pytest.approx(run.valid.loss, abs=1e-5)
    assert [len(sample.tokens) for sample in lm.generate(["a", "the"], beams=2, max_new_tokens=40)] == [40, 40]
    store = lm.index(out="store")  # a bigram's neighbours tell it the true counts, which 12 steps have not
    assert lm.evaluate(datastore=store, knn_lambda=0.5).loss < run.valid.loss - 0.3
    assert labml_lm.resume(moved, configs=Configs, max_steps=14).steps == 14


def test_a_loss_hook_keeps_the_loops_promises(config):
    class Doubled(LMConfigs):
        def loss(self, batch):
            logits, _ = self.model(batch[0])
            return 2 * self.loss_func(logits, batch[1])

        def other_metrics(self, output, target):
            tracker.add("top.", output.max())

    config |= {"accumulation_steps": 2, "dropout": 0.1}
    run = labml_lm.train(config, configs=Doubled)
    assert run.valid.loss == pytest.approx(2 * math.log(run.valid.perplexity))
    assert labml_lm.load(run, checkpoint="last").evaluate().perplexity == pytest.approx(run.valid.perplexity, rel=1e-5)
    assert {"accuracy.train", "accuracy.valid", "top.train", "top.valid"} <= set(run.metrics)
    paused = labml_lm.train(config, configs=Doubled, stop_after_steps=5)
    with pytest.raises(UserError, match="loss"):
        labml_lm.resume(paused)
    assert_same_weights(labml_lm.resume(paused, configs=Doubled), run)


def test_an_overridden_step_takes_over_the_update(config, capsys):
    modes = set()

    class Manual(Configs):
        def step(self, batch, batch_idx):
            modes.add((self.mode.is_train, self.model.training, torch.is_grad_enabled()))
            output, _ = self.model(batch[0].to(self.device))
            loss = self.loss_func(output, batch[1].to(self.device))
            tracker.add("loss.", loss)
            self.accuracy(output, batch[1].to(self.device))
            self.accuracy.track()
            if self.mode.is_train:
                tracker.add_global_step(batch[0].numel())
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            tracker.save()

        def sample(self):
            logger.log("own \x1b[2J sample")

    config |= {"grad_norm_clip": None}
    manual, usual = labml_lm.train(config, configs=Manual), labml_lm.train(config, configs=Configs)
    assert_same_weights(manual, usual, 1e-6)
    assert (manual.valid.loss, manual.valid.accuracy, manual.tokens) == pytest.approx(
        (usual.valid.loss, usual.valid.accuracy, usual.tokens)
    )
    assert modes == {(True, True, True), (False, False, False)}
    assert r"own \x1b[2J sample" in capsys.readouterr().err


def test_the_users_own_loader_resumes_exactly(config):
    class Loaded(LMConfigs):
        pass

    @option(Loaded.train_loader)
    def shuffled_by_torch(c):
        windows = c.text.text_to_i(c.text.train)[:900].unfold(0, 17, 16)
        collate = lambda rows: (torch.stack(rows).T[:-1], torch.stack(rows).T[1:])  # noqa: E731
        return torch.utils.data.DataLoader(windows, 8, shuffle=True, collate_fn=collate)

    paused = labml_lm.train(config, configs=Loaded, stop_after_steps=9)
    assert_same_weights(labml_lm.resume(paused, configs=Loaded), labml_lm.train(config, configs=Loaded))


def test_a_callable_tokenizer_is_asked_for_again(config):
    run = labml_lm.train(config, tokenizer=str.split)
    assert run.valid.bits_per_byte is None
    with pytest.raises(UserError, match="Pass it again: tokenizer="):
        labml_lm.load(run)
    assert (
        len(labml_lm.load(run, tokenizer=str.split).generate("the", max_new_tokens=3, banned_tokens=[]).text.split())
        == 3
    )


def test_a_callback_fires_once_for_each_optimizer_step(config):
    seen = []
    labml_lm.train(
        config, accumulation_steps=4, callbacks=[Every(5, lambda c: seen.append((c.progress.steps, c.model.training)))]
    )
    assert seen == [(5, False), (10, False)]


PUBLISHED = {
    "transformers/basic/autoregressive_experiment.py": {
        "d_model": 16,
        "transformer.n_heads": 2,
        "transformer.n_layers": 1,
    },
    "transformers/gpt/__init__.py": {"transformer.d_model": 16, "transformer.n_heads": 2, "transformer.n_layers": 1},
    "transformers/xl/experiment.py": {"d_model": 16, "n_layers": 1},
    "transformers/switch/experiment.py": {"d_model": 16, "n_layers": 1},
    "transformers/feedback/experiment.py": {"d_model": 16, "n_layers": 1, "d_ff": 16},
    "hypernetworks/experiment.py": {"d_model": 16},
}


@pytest.mark.parametrize("script", PUBLISHED)
def test_labml_nn_experiments_run_when_ported_as_the_docs_say(script, corpus, monkeypatch):
    if not (spec := importlib.util.find_spec("labml_nn")):
        pytest.skip("labml-nn is not installed: pip install --no-deps labml-nn")
    source = (Path(spec.origin).parent / script).read_text(encoding="utf-8")
    source = source.replace("from labml_nn.experiments.nlp_autoregression import", "from labml_lm import")
    source = source.replace(
        "from labml_nn.helpers.metrics import SimpleState", "from labml_helpers.metrics.simple_state import SimpleState"
    )
    source = re.sub(r"experiment.add_pytorch_models\(.*|tracker.add\('model', self.model\)", "pass", source)
    smaller = PUBLISHED[script] | {
        "seq_len": 16,
        "batch_size": 8,
        "max_steps": 4,
        "valid_tokens": 200,
        "prompt": "the",
        "device": "cpu",
    }
    configs = experiment.configs
    monkeypatch.setattr(experiment, "configs", lambda conf, values: configs(conf, values | smaller))
    write("data/tiny_shakespeare.txt", corpus.read_text())
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("ported", write("ported.py", source))
    )
    monkeypatch.setitem(sys.modules, "ported", module)
    module.__spec__.loader.exec_module(module)
    module.main()
    run = labml_lm.find_run("latest")
    assert (run.status, run.steps, run.tokens) == ("finished", 4, 4 * 16 * 8)
    assert "model.src_embed" in " ".join(weights(run))  # their model, not ours
    assert run.valid.accuracy is not None


def test_init_may_set_objects_and_an_option_may_give_state_modules(config):
    class Counter(SimpleStateModule):
        epochs = 0

        def on_epoch_start(self):
            Counter.epochs += 1

    class Own(LMConfigs):
        helper: object

        def init(self):
            self.helper, self.loss_func = object(), lambda output, target: 0 * output.sum() + 7

    @option(Own.state_modules)
    def counters():
        return [Counter()]

    run = labml_lm.resume(labml_lm.train(config, configs=Own, stop_after_steps=3), configs=Own)
    assert (run.steps, run.valid.loss) == (12, 7)
    assert Counter.epochs


def test_a_hook_draws_new_random_numbers_each_time(config):
    drawn = set()
    labml_lm.train(config, valid_every=4, callbacks=[Every(4, lambda c: drawn.add(torch.rand(()).item()))])
    assert len(drawn) == 3


def test_loading_leaves_the_callers_module_alone(config):
    model = LSTM(21, 8, 1)
    run = labml_lm.train(config, model=model, stop_after_steps=3)
    labml_lm.load(run, model=model, precision="bfloat16")
    assert labml_lm.resume(run, model=model).steps == 12
