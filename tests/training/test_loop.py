import math
import random
import shutil
from itertools import accumulate, chain, count, pairwise, repeat
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, assert_same_weights, plain_scores, story, write

import labml_lm
from labml_lm import Every, LMConfigs, UserError
from labml_lm.configs.decays import raised_decays
from labml_lm.training.optimizers import Noam, orthogonalise
from labml_lm.training.rates import Linear, rate_factor


def test_it_learns_and_tracks_all_that_it_promises(run):
    metrics = run.metrics
    assert run.valid.loss < 0.5 < metrics["loss.train"].values[0]
    assert metrics["loss.train"].steps[-1] == run.tokens == 80 * 32 * 8
    names = {
        "accuracy.train",
        "perplexity.valid",
        "bits_per_byte.valid",
        "learning_rate",
        "grad_norm",
        "tokens_per_second",
    }
    assert names <= set(metrics)
    for name in (
        "accuracy.valid",
        "module.model.blocks.0.var",
        "param.model.head.weight.l2",
        "grad.model.head.weight.l1",
    ):
        assert metrics[name].steps == metrics["loss.valid"].steps
    assert len(metrics["loss.valid"].steps) == 5


@pytest.mark.parametrize("loader", ["shuffled_valid_loader", "sequential_valid_loader"])
@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_validation_equals_a_plain_loop(config, corpus, loader, model):
    run = labml_lm.train(config, valid_loader=loader, model=model, dropout=0.3)
    lm, text = labml_lm.load(run, checkpoint="last", device="cpu"), corpus.read_text()
    ids = lm.encode(text[int(0.9 * len(text)) :])
    scores = torch.cat(
        [plain_scores(lm.predictor.plain.model, ids[start : start + 33]) for start in range(0, len(ids) - 1, 32)]
    )
    assert run.valid.tokens == len(scores) == len(ids) - 1
    assert run.valid.loss == pytest.approx(-scores.mean().item(), abs=1e-5)
    assert run.valid.bits_per_byte == pytest.approx(run.valid.loss / math.log(2))


@pytest.mark.parametrize("keys", [{}, {"model": "lstm"}, {"objective": "diffusion"}], ids=str)
def test_no_model_beats_chance_on_random_text(config, keys):
    text = write("noise.txt", "".join(random.Random(0).choices("abcdefgh", k=60_000)))
    assert labml_lm.train(config | keys, text=text, max_steps=60).valid.loss > math.log(8) - (
        0.15 if "objective" in keys else 0.01
    )


@pytest.mark.parametrize("name", ["Muon", "AdamW", "Adam", "SGD", "Noam"])
def test_each_optimizer_learns_and_resumes_exactly(config, name):
    config |= {"optimizer": name, "max_steps": 20} | ({"optimizer.warmup": 100} if name == "Noam" else {})
    whole = labml_lm.train(config)
    assert whole.valid.loss < whole.metrics["loss.train"].values[0] - 0.15
    assert_same_weights(labml_lm.resume(labml_lm.train(config, stop_after_steps=7)), whole)


@pytest.mark.parametrize(
    "keys", [{}, {"model": "lstm"}, {"objective": "diffusion"}, {"precision": "bfloat16"}], ids=str
)
def test_a_resume_is_exact_with_dropout_and_accumulation_across_epochs(config, keys):
    config |= keys | {"text": write("short.txt", story(50)), "dropout": 0.2, "accumulation_steps": 3, "max_steps": 16}
    whole = labml_lm.train(config)
    paused = labml_lm.train(
        config
        | {
            "stop_after_steps": 4,
            "valid_every": 3,
            "samples.enabled": True,
            "samples.every_n_steps": 5,
            "samples.max_new_tokens": 3,
        }
    )
    assert (paused.status, paused.steps) == ("paused", 4)
    resumed = labml_lm.resume(labml_lm.resume(paused, stop_after_steps=11))
    assert_same_weights(resumed, whole)
    assert (resumed.path, resumed.status, resumed.valid) == (paused.path, "finished", whole.valid)


@pytest.mark.parametrize("kind", ["text", "pairs", "diffusion", "lstm"])
def test_micro_batches_give_the_gradient_of_one_big_batch(config, kind):
    config |= {"optimizer": "SGD", "max_steps": 5, "batch_size": 7} | {
        "diffusion": {"objective": "diffusion"},
        "lstm": {"model": "lstm"},
    }.get(kind, {})
    if kind == "pairs":  # of unequal lengths, with a last batch that has fewer rows than micro-batches
        lines = ["ab" * (1 + i % 9) + str(i) for i in range(15)]
        sides = {"source": write("s", "\n".join(lines)), "target": write("t", "\n".join(reversed(lines)))}
        config |= sides | {f"valid_{name}": path for name, path in sides.items()} | {"text": None, "seq_len": 64}
    assert_same_weights(
        labml_lm.train(config), labml_lm.train(config, accumulation_steps=3, activation_checkpointing=True), 1e-6
    )


def test_the_lstm_carries_its_state_within_an_epoch(config):
    seen = []

    class Watched(LMConfigs):
        def init(self):
            self.model.lstm.register_forward_hook(
                lambda lstm, inputs, output: seen.append((inputs[1][0], output[1][0])) if lstm.training else None
            )

    run = labml_lm.train(config, configs=Watched, model="lstm", max_steps=None, epochs=2)
    starts = [i for i, (state, _) in enumerate(seen) if not state.any()]
    assert starts == [0, run.steps // 2]
    assert all(torch.equal(seen[i][0], seen[i - 1][1]) for i in range(len(seen)) if i not in starts)


@pytest.fixture
def steady(monkeypatch):
    """A machine whose clock goes on by a hundredth of a second each time that it is read, at 50,000 tokens a second."""
    monkeypatch.setattr("labml_lm.training.schedule.time", SimpleNamespace(perf_counter=count(0, 0.01).__next__))
    monkeypatch.setattr("labml_lm.configs.timing.tokens_per_second", lambda *_, **__: 50_000)


def test_the_first_length_that_is_reached_ends_the_run(config, steady):
    by_epochs = labml_lm.train(config, epochs=2, max_steps=10_000, inner_iterations=3, valid_every=None, batch_size=64)
    assert (by_epochs.steps, len(by_epochs.metrics["loss.valid"].steps)) == (
        2 * math.ceil(int(0.9 * len(story())) // 32 / 64),
        6,
    )
    by_time = labml_lm.train(config, max_steps=10**9, max_seconds=0.3)
    assert by_time.status == "finished" and 20 <= by_time.steps < 30 and 0.25 < by_time.train_seconds <= 0.3 + 1e-6
    assert by_time.metrics["learning_rate"].values[-1] < by_time.metrics["learning_rate"].values[0]
    with pytest.raises(UserError, match="has finished"):
        labml_lm.resume(by_time)


def test_a_finished_run_goes_on_along_the_longer_schedule(config):
    run = labml_lm.resume(labml_lm.train(config), max_steps=30)
    assert (
        run.metrics["learning_rate"].values[-1]
        == labml_lm.train(config, max_steps=30).metrics["learning_rate"].values[-1]
    )
    with pytest.raises(UserError, match="d_model cannot change"):
        labml_lm.resume(run, max_steps=40, d_model=64)


def test_the_best_checkpoint_has_the_lowest_loss(config):
    run = labml_lm.train(config, valid_every=4, callbacks=[Every(9, lambda c: c.model.head.weight.mul_(-9))])
    assert run.best_loss == min(run.metrics["loss.valid"].values) < run.valid.loss
    assert labml_lm.load(run).evaluate().loss == pytest.approx(run.best_loss, abs=1e-5)


def test_a_loss_that_is_not_finite_stops_the_run_and_overwrites_nothing(config):
    with pytest.raises(UserError, match=r"not finite.*learning_rate"):
        labml_lm.train(config, save_every=1, callbacks=[Every(6, lambda c: c.model.head.weight.fill_(math.nan))])
    run = labml_lm.find_run("latest")
    assert run.status == "failed"
    assert_same_weights(labml_lm.resume(run, callbacks=[]), labml_lm.train(config))


def test_two_runs_in_one_process_share_nothing(config):
    first = labml_lm.train(config | {"device.use_cuda": False})
    other = labml_lm.train(config | {"seed": 1, "optimizer.learning_rate": 0.1, "device.use_cuda": False})
    again = labml_lm.train(config)
    assert_same_weights(first, again)
    assert first.metrics["loss.train"].steps == again.metrics["loss.train"].steps
    assert other.valid.loss != first.valid.loss


def test_unknown_and_capped_validation_are_reported(config, capsys):
    run = labml_lm.train(config, valid_text=write("v.txt", "the cat ж\n" * 100), valid_tokens=320)
    assert (run.valid.tokens, run.valid.is_capped, run.valid.bits_per_byte) == (320, True, None)
    assert run.valid.unknown_share == pytest.approx(0.1, abs=0.02)
    assert "capped by valid_tokens" in capsys.readouterr().err
    assert labml_lm.load(run, checkpoint="last").evaluate(split="valid").loss == pytest.approx(run.valid.loss, abs=1e-5)


def test_a_run_generates_without_its_corpus(config, corpus):
    run = labml_lm.train(config, text=write("gone.txt", corpus.read_text()), tokenizer="bpe", vocab_size=280)
    (run.path.parent.parent.parent / "gone.txt").unlink()
    shutil.rmtree("data")
    assert labml_lm.load(run).generate("the", max_new_tokens=5, min_new_tokens=5).tokens


def test_auto_picks_and_stores_a_recipe(corpus, capsys, steady):
    run = labml_lm.train(text=corpus, max_seconds=0.5, d_model=32, sample_length=0)
    assert (run.config["preset"], run.config["d_model"]) == ("auto", 32)
    assert f"preset=auto chose d_model=32 n_layers={run.config['n_layers']}" in capsys.readouterr().err
    assert labml_lm.load(run, checkpoint="last").evaluate().loss == pytest.approx(run.valid.loss, abs=1e-4)


def test_noam_follows_the_papers_formula():
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer = Noam([weight], d_model=64, warmup=4, lr=2.0, weight_decay=0)
    for t in range(1, 9):
        before, weight.grad = weight.item(), torch.ones_like(weight)
        optimizer.step()
        assert before - weight.item() == pytest.approx(2 * 64**-0.5 * min(t**-0.5, t * 4**-1.5))


def test_newton_schulz_comes_close_to_the_orthogonal_factor():
    x = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0)) * 1e-4
    u, _, v = torch.linalg.svd(x, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(x, 3) - u @ v, 2).max() < 0.35
    assert not orthogonalise(torch.zeros(1, 4, 8), 3).any()


@given(st.integers(0, 10**6), st.floats(0, 1), st.none() | st.integers(0, 1000), st.floats(0.01, 1))
def test_the_rate_stays_within_its_peak_and_ends_at_zero(step, fraction, warmup, decay_share):
    assert 0 <= rate_factor(step, fraction, warmup, Linear(decay_share)) <= 1
    assert rate_factor(step, 1.0, warmup, Linear(decay_share)) == 0


def test_a_run_that_auto_sized_goes_on_by_steps_and_loads(corpus, steady):
    run = labml_lm.train(text=corpus, max_seconds=0.2, accumulation_steps=20, sample_length=0, device="cpu")
    assert labml_lm.resume(run, max_steps=run.steps + 2).steps == run.steps + 2
    assert labml_lm.load(run).generate("a").text


def test_more_time_gives_a_larger_model_and_then_the_same_run(steady):
    keys = {"text": write("long.txt", story(6000)), "valid_tokens": 500, "sample_length": 0, "stop_after_steps": 1}
    runs = [labml_lm.train(keys, max_seconds=each, is_save_models=False, device="cpu") for each in (3, 600, 6000)]
    assert runs[0].parameters < runs[1].parameters
    assert runs[1].config == runs[2].config | {"max_seconds": 600}
    dense = labml_lm.train(keys, max_seconds=3, optimizer="AdamW", is_save_models=False, device="cpu")
    assert dense.config["ngram_rows"] < runs[0].config["ngram_rows"]


@pytest.mark.parametrize("length", ["epochs", "max_seconds"])
def test_weight_decay_rises_with_the_epochs_unless_it_is_set(config, steady, length):
    """A tenth of a second is half an epoch."""
    keys = config | {"max_steps": None, "stop_after_steps": 1, "optimizer.weight_decay": 0.01}
    runs = [labml_lm.train(keys, **{length: each}) for each in (0.1, 2, 6)]
    fresh, few, many = (run.config["optimizer.ngram_decay"] for run in runs)
    assert 0.005 == fresh < few < many
    assert {run.config["optimizer.weight_decay"] for run in runs} == {0.01}
    assert labml_lm.resume(runs[1], stop_after_steps=2, **{length: 9}).config["optimizer.ngram_decay"] == few


def test_auto_gives_a_very_short_text_few_epochs_and_the_smallest_model(corpus, steady):
    config = labml_lm.train(text=corpus, max_seconds=6000, stop_after_steps=1, sample_length=0, device="cpu").config
    assert (config["epochs"], config["n_layers"]) == (4, 1)


def test_auto_gives_a_short_text_fewer_epochs_as_characters_than_as_words(steady):
    keys = {"max_seconds": 1, "stop_after_steps": 1, "sample_length": 0, "valid_tokens": 500, "device": "cpu"}
    keys |= {"text": write("short.txt", "a b c\n" * 60_000), "strict_split": False, "is_save_models": False}
    assert [labml_lm.train(keys, tokenizer=each).config["epochs"] for each in ("character", "whitespace")] == [4, 8]


def test_further_training_has_the_decays_of_its_own_length(config):
    keys = config | {"max_steps": None, "stop_after_steps": 1, "sample_length": 0}
    short, long = (labml_lm.train(keys, epochs=epochs) for epochs in (0.5, 9))
    for first, expected in ((short, long), (long, short)):
        further = labml_lm.train(
            init_from=first, text=keys["text"], epochs=expected.config["epochs"], stop_after_steps=1
        )
        for name in ("optimizer.weight_decay", "optimizer.ngram_decay"):
            assert further.config[name] == expected.config[name] != first.config[name]


def test_a_large_n_gram_table_does_not_cut_the_validation_short(config):
    long = write("long.txt", story(3000, seed=1))
    run = labml_lm.train(config, valid_text=long, ngram_rows=1 << 18, max_steps=1, is_save_models=False)
    assert not run.valid.is_capped


def test_many_epochs_on_a_small_text_do_not_ruin_the_model(config):
    text = write("small.txt", (ROOT / "docs/configuration.md").read_text(encoding="utf-8")[:5000])
    keys = config | {"text": text, "max_steps": None, "epochs": 25, "valid_every": 50, "ngram_rows": 4096}
    run = labml_lm.train(keys, sample_length=0, is_save_models=False)
    assert run.valid.loss < 1.15 * run.best_loss


def test_a_long_run_on_words_does_not_forget_its_rare_words():
    """The decays are near those that gave the Penn Treebank's best perplexity in ten epochs."""
    rates = {"learning_rate": 0.015, "embedding_rate": 15.0, "head_rate": 0.4, "ngram_rate": 12.0}
    best = {"weight_decay": 0.4, "embedding_decay": 0.31, "head_decay": 0.47, "ngram_decay": 0.9}
    assert raised_decays(rates, True, 192, epochs=10, steps_per_epoch=227) == pytest.approx(best, rel=0.15)
    series = [raised_decays(rates, True, 192, epochs, 227) for epochs in range(1, 80)]
    assert all(fewer[name] <= more[name] for fewer, more in pairwise(series) for name in best)


def test_auto_sizes_for_the_nearest_of_the_users_lengths(steady):
    keys = {"text": write("long.txt", story(9000)), "max_seconds": 600, "valid_tokens": 500, "sample_length": 0}
    few, many = (labml_lm.train(keys, **length, stop_after_steps=1) for length in ({"max_steps": 20}, {}))
    assert few.parameters < many.parameters


def test_auto_gives_pairs_more_layers_with_more_time_and_never_dropout(steady, pairs):
    def chosen(seconds):
        c = LMConfigs()
        c.source, c.target, c.max_seconds, c.device = source, target, seconds, "cpu"
        c.valid_source, c.valid_target = pairs.values()
        return c.n_layers, c.dropout

    source, target = (write(path.name, (path.read_text(encoding="utf-8") + "\n") * 40) for path in pairs.values())
    assert (chosen(110), chosen(350)) == ((4, 0), (6, 0))


def test_auto_spends_ample_time_on_a_short_text_in_small_steps(steady):
    def chosen(**keys):
        c = LMConfigs()
        for name, value in ({"text": write("short.txt", story(1000)), "device": "cpu"} | keys).items():
            setattr(c, name, value)
        return c.d_model, c.pointer, c.batch_size

    assert chosen(max_seconds=60) == (128, True, 2)
    assert chosen(max_seconds=60, accumulation_steps=4) == (128, True, 4)
    assert chosen(max_seconds=60, seq_len=16) == (128, True, 8)


def test_auto_is_not_thrown_by_a_slow_spell_of_the_machine(monkeypatch):
    def chosen(step_seconds):
        clock = accumulate(each for seconds in step_seconds for each in (0, seconds))
        monkeypatch.setattr("labml_lm.configs.timing.time", SimpleNamespace(perf_counter=clock.__next__))
        c = LMConfigs()
        c.text, c.max_seconds, c.device = write("long.txt", story(6000)), 30, "cpu"
        return c.d_model

    assert chosen(chain([0.2] * 3, repeat(0.1))) == chosen(repeat(0.1)) > chosen(repeat(0.2))


def test_each_validation_shows_a_greedy_and_a_drawn_sample(config, capsys):
    lm = labml_lm.load(labml_lm.train(config, prompt="the", valid_every=99, sample_length=30))
    greedy, drawn = (lm.generate("the", max_new_tokens=30, temperature=each, seed=12) for each in (0, 0.8))
    assert f"\n{greedy}\ndrawn: {drawn}\n" in capsys.readouterr().err and greedy.text != drawn.text


def test_other_splits_are_left_out_of_a_folder(config):
    write("texts/train.txt", story())
    run = labml_lm.train(config, text="texts", valid_text=write("texts/valid.txt", "ж" * 50))
    assert run.valid.unknown_share == 1


def test_a_resume_marks_only_what_it_changes_as_given(config):
    paused = labml_lm.train(config, stop_after_steps=2)
    before = set(paused.stored["given"])
    assert set(labml_lm.resume(paused, log_every=3).stored["given"]) - before == {"log_every"}


def test_no_budget_makes_auto_pick_a_model_that_its_text_is_too_short_for(steady):
    keys = {"valid_tokens": 500, "sample_length": 0, "stop_after_steps": 1, "is_save_models": False, "device": "cpu"}
    run = labml_lm.train(keys, text=write("megabyte.txt", story(36_000)), max_seconds=100_000)
    assert (run.config["n_layers"], run.config["d_model"]) == (6, 256)
