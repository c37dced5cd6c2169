"""The numbers of training do not drift: stored loss curves, and Muon beside its definition."""

import json
import math
import os

import pytest
import torch
from support import ROOT, TINY, assert_same_weights, read_json

import labml_lm
from labml_lm.training.optimizers import Muon, coalesced

CURVES = ROOT / "tests/data/loss_curves.json"  # after a change that is meant, RECORD_CURVES=1 writes them anew
RUNS = {
    "transformer": {"n_layers": 2, "n_local_layers": 1},
    "dropout and accumulation": {"dropout": 0.1, "accumulation_steps": 2},
    "AdamW and words": {"optimizer": "AdamW", "tokenizer": "whitespace"},
    "words and a sampled softmax": {"tokenizer": "whitespace", "sampled_softmax": 6},
    "lstm": {"model": "lstm"},
    "diffusion": {"objective": "diffusion"},
    "a match model": {"match_model": True},
    "diffusion with a match model": {"objective": "diffusion", "match_model": True},
    "pairs": {"seq_len": 128},
    "diffusion of pairs": {"seq_len": 128, "objective": "diffusion"},
    "fine-tuned": {"optimizer.learning_rate": 0.01},
}


@pytest.mark.parametrize("name", RUNS)
def test_the_loss_curve_is_the_stored_one(name, corpus, pairs, pretrained):
    keys = TINY | (pairs if "pairs" in name else {"text": corpus}) | RUNS[name]
    keys |= {"model": pretrained["llama"].name} if name == "fine-tuned" else {}
    metrics = labml_lm.train(keys, max_steps=12, valid_every=6, sample_length=0, precision="float32").metrics
    curve = {split: [round(loss, 4) for loss in metrics[f"loss.{split}"].values] for split in ("train", "valid")}
    if os.environ.get("RECORD_CURVES"):
        lines = [f'  "{own}": {json.dumps(each)}' for own, each in (read_json(CURVES) | {name: curve}).items()]
        CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        pytest.skip("recorded")
    assert curve == {split: pytest.approx(losses, abs=2e-3) for split, losses in read_json(CURVES)[name].items()}


@pytest.mark.parametrize("shape", [(6, 6), (4, 10), (12, 3)])
def test_muon_moves_a_matrix_as_its_singular_values_say(shape):
    """Newton–Schulz keeps the singular vectors, and applies a polynomial to each singular value."""
    generator, rate, momentum, decay = torch.Generator().manual_seed(0), 0.1, 0.9, 0.5
    weights = [torch.nn.Parameter(torch.randn(shape, generator=generator)) for _ in range(2)]  # which it stacks
    group = {"params": weights, "lr": rate, "weight_decay": decay, "is_matrix": True, "steps": 3}
    optimizer = Muon([group], momentum, (0.9, 0.99), 1e-8)
    expected, means = [weight.detach().double() for weight in weights], [0, 0]
    for _ in range(3):
        for i, weight in enumerate(weights):
            weight.grad = torch.randn(shape, generator=generator)
            means[i] = momentum * means[i] + (1 - momentum) * weight.grad.double()
            u, s, v = torch.linalg.svd(momentum * means[i] + (1 - momentum) * weight.grad, full_matrices=False)
            s = s / (s**4).sum() ** 0.25
            for _ in range(3):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            expected[i] = (1 - rate * decay) * expected[i] - rate * max(1, shape[0] / shape[1]) ** 0.5 * (u * s) @ v
        optimizer.step()
    torch.testing.assert_close([weight.detach().double() for weight in weights], expected, atol=1e-5, rtol=0)


def test_muon_moves_all_else_as_torchs_adamw_does():
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 9)) for _ in range(2))
    optimizers = [
        Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.3}], 0.9, (0.6, 0.99), 1e-3),
        torch.optim.AdamW([theirs], 0.1, (0.6, 0.99), 1e-3, 0.3),
    ]
    for step in range(4):
        for weight, optimizer in zip((ours, theirs), optimizers, strict=True):
            weight.grad = (weight.detach() + step).sin()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_table_moves_by_rows_as_the_formula_says(is_sparse):
    generator, rate, beta, decay = torch.Generator().manual_seed(0), 0.1, 0.9, 0.5
    table = torch.nn.Parameter(torch.randn(6, 4, generator=generator))
    optimizer = Muon([{"params": [table], "lr": rate, "weight_decay": decay, "is_table": True}], 0.9, (0.6, beta), 0)
    expected, mean_squares = table.detach().clone(), torch.zeros(6)
    for step in range(1, 11):
        gradient, read = torch.zeros(6, 4), [0, step % 4 + 1]
        gradient[read] = torch.randn(2, 4, generator=generator)
        table.grad = gradient.to_sparse(1) if is_sparse else gradient
        optimizer.step()
        expected *= math.exp(-8 * rate * decay) if step == 8 else 1
        mean_squares = beta * mean_squares + (1 - beta) * gradient.square().mean(1)
        for row in read:
            spread = mean_squares[row] / (1 - beta**step) + gradient[read].square().mean()
            expected[row] -= rate * gradient[row] / spread.sqrt()
    torch.testing.assert_close(table.detach(), expected)


@pytest.mark.parametrize("rows", [[], [3], [0, 2, 4], [0, 2, 2], [4, 2, 0], [1, 3, 1, 3]], ids=str)
def test_a_sparse_gradient_has_each_row_once_after_accumulation(rows):
    indices, values = torch.tensor([rows], dtype=torch.long), torch.randn(len(rows), 2)
    found = coalesced(torch.sparse_coo_tensor(indices, values, (5, 2), check_invariants=True))
    assert found.indices()[0].tolist() == sorted(set(rows))
    torch.testing.assert_close(found.to_dense(), torch.zeros(5, 2).index_add_(0, indices[0], values))


def test_a_sparse_gradient_trains_as_a_dense_one_does(config, monkeypatch):
    config |= {"accumulation_steps": 2, "grad_norm_clip": 0.1, "max_steps": 9}
    sparse = labml_lm.train(config)
    monkeypatch.setattr("labml_lm.training.step.row_wise_tables", lambda *_: [])
    dense = labml_lm.train(config)
    assert_same_weights(sparse, dense, 1e-3)
    for name in ("grad_norm", "grad.model.ngrams.weight.l2"):
        assert sparse.metrics[name].values == pytest.approx(dense.metrics[name].values, rel=1e-3)


@pytest.mark.parametrize(("model", "epochs"), [("transformer", 4), ("llama", 4), ("lstm", 1)])
def test_only_models_that_forget_by_weight_decay_read_their_first_epochs_in_one_order(config, model, epochs):
    config |= {
        "model": model,
        "train_loader": "shuffled_train_loader",
        "max_steps": None,
        "epochs": 2,
        "batch_size": 64,
    }
    usual, other = labml_lm.train(config), labml_lm.train(config, reshuffle_after=5 - epochs)
    assert usual.config["reshuffle_after"] == epochs
    assert usual.metrics["loss.train"].values[0] == other.metrics["loss.train"].values[0]
    assert usual.valid.loss != other.valid.loss
