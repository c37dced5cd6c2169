"""A swapped part, or a model that extends ours, keeps the recipe. A part that would give wrong results is refused."""

import copy
from pathlib import Path

import pytest
import torch
from labml.configs import option
from support import assert_same_weights, plain_log_probs, plain_scores, weights
from torch import nn
from torch.nn import functional as F

import labml_lm
from labml_lm import Attention, LMConfigs, Transformer, UserError, linear


class SwiGLU(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.up, self.down = nn.Linear(d_model, 2 * d_ff), linear(d_ff, d_model, zero=True)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * value)


class OneHead(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.qkv = nn.Linear(d_model, 3 * d_model)

    def forward(self, x, context):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        k, v = context.with_past(k), context.with_past(v)
        bias = None if context.bias is None else context.bias[:, :1]
        return F.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=bias, is_causal=context.is_causal)[
            :, 0
        ]


class Distances(nn.Module):
    """Learnt, and with a term that depends on the key's own position."""

    def __init__(self, n_heads):
        super().__init__()
        self.slopes = nn.Parameter(torch.rand(n_heads, 1, 1))

    def forward(self, queries, keys):
        return -self.slopes * (queries[:, None] - keys).abs() + 2 * (keys == 0)


class Parts(LMConfigs):
    feed_forward, attention, norm, position_bias = "gelu", "multi_head", "layer_norm", "none"


option(Parts.feed_forward, "swiglu")(lambda c: lambda layer: SwiGLU(c.d_model, c.d_model * (1 + layer)))
option(Parts.attention, "one_head")(lambda c: lambda layer: OneHead(c.d_model))
option(Parts.norm, "weighted")(lambda c: lambda layer: nn.LayerNorm(c.d_model))
option(Parts.position_bias, "distances")(lambda c: Distances(c.n_heads))
SWAPS = {"feed_forward": "swiglu", "attention": "one_head", "norm": "weighted", "position_bias": "distances"}


@pytest.mark.parametrize("key", SWAPS)
def test_a_swapped_part_keeps_the_recipe_the_cache_and_exact_resume(config, key):
    usual = labml_lm.train(config := config | {"n_layers": 2, "dropout": 0.1}, stop_after_steps=1)
    config |= {key: SWAPS[key], "precision": "bfloat16"}
    run = labml_lm.train(config, configs=Parts)
    assert {name for name in run.config if run.config[name] != usual.config[name]} == {
        key,
        "precision",
        "stop_after_steps",
    }
    assert any(key in name for name in weights(run)) and run.parameters != usual.parameters
    assert_same_weights(labml_lm.resume(labml_lm.train(config, configs=Parts, stop_after_steps=5), configs=Parts), run)
    with pytest.raises(UserError, match=f"{key} from your own code"):
        labml_lm.load(run)
    lm = labml_lm.load(run, configs=Parts)
    for sample in lm.generate(["a", "the old dog"], max_new_tokens=9, seed=0):  # with a KV cache, and padded
        expected = plain_scores(lm.model, lm.encode(sample.prompt) + sample.tokens)[-9:]
        assert sample.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert lm.attention("the cat").sum(-1).allclose(torch.ones(1))
    assert labml_lm.load(run, configs=Parts, precision="bfloat16").evaluate().loss == pytest.approx(
        run.best_loss, abs=0.05
    )


def test_a_parts_weights_join_the_optimizers_groups(config):
    c = Parts()
    c._set_values(config | SWAPS)
    groups = {p: group for group in c.optimizer.param_groups for p in group["params"]}
    block = c.model.blocks[0]
    assert groups[block.feed_forward.up.weight]["is_matrix"] and groups[block.attention.qkv.weight]["is_matrix"]
    assert not any(groups[p]["is_matrix"] for p in (c.model.head.weight, c.model.last_norm.weight))
    assert len(groups) == len(list(c.model.parameters()))


def test_a_sliding_window_hides_what_lies_outside_it(config):
    def window(queries, keys):
        return torch.where(queries[:, None] - keys < 3, 0.0, -torch.inf)

    lm = labml_lm.load(labml_lm.train(config, position_bias=window), position_bias=window)
    assert torch.equal(lm.attention("the old cat")[0, 1] > 0, torch.ones(11, 11).tril().triu(-2).bool())


def test_changed_code_in_a_part_is_refused(config):
    def looking_back(distance):
        return lambda queries, keys: 50.0 * (queries[:, None] - keys == distance)

    run = labml_lm.train(config, position_bias=looking_back(70), seq_len=200)
    with pytest.raises(UserError, match="code has changed"):
        labml_lm.load(run, position_bias=looking_back(151))


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.batch_norm = function, nn.BatchNorm1d(32)

    def forward(self, x, context=None):
        return self.function(self, x)


class Forgetful(Attention):
    def forward(self, x, context):
        return self.out(
            F.scaled_dot_product_attention(*self.project(x, context), is_causal=True).transpose(1, 2).flatten(2)
        )


class Leaking(Transformer):
    def forward(self, data):
        return super().forward(data)[0].roll(-1, 0), None


class Unmasked(Attention):
    def forward(self, x, context):
        q, k, v = self.project(x, context)
        k, v = context.with_past(k), context.with_past(v)
        causal = torch.arange(k.size(2)) <= context.slots[:, None]
        return self.out(F.scaled_dot_product_attention(q, k, v, causal).transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("key", "part", "message"),
    [
        ("feed_forward", lambda layer: Applies(lambda _, x: x.roll(-1, 1)), "feed_forward, the model sees the future"),
        ("norm", lambda layer: Applies(lambda own, x: own.batch_norm(x.mT).mT), "norm, the model sees the future"),
        ("feed_forward", lambda layer: Applies(lambda _, x: x.cumsum(1)), "with a KV cache"),
        ("attention", lambda layer: Forgetful(32, 2), "with a KV cache"),
        ("attention", lambda layer: Unmasked(32, 2), "padding changes"),
        ("attention", lambda layer: nn.Linear(32, 32), r"takes \(x, context\)"),
        ("position_bias", lambda queries, keys: torch.where(queries[:, None] < keys, 0, -torch.inf), "future"),
        ("position_bias", lambda queries, keys: queries[:, None] >= keys, "tensor of numbers"),
        ("position_bias", lambda queries, keys: keys[:, None] - queries, r"\[heads, T, S\] is \[2, 2, 32\]"),
        ("position_bias", lambda queries, keys: torch.log(keys - queries[:, None]), "not finite"),
        ("feed_forward", nn.Linear(32, 32), "lambda layer"),
        ("feed_forward", lambda layer: None, "must return a torch.nn.Module"),
        ("feed_forward", lambda layer: Applies(lambda _, x: (x, 0)), "feed_forward must return one tensor.* a tuple"),
        ("feed_forward", lambda layer: nn.Linear(32, 1), r"not \[2, 32, 1\]"),
        ("norm", nn.RMSNorm, "lambda layer"),
        ("norm", lambda: nn.RMSNorm(32), "lambda layer"),
        ("model", Leaking(21, 32, 1, 2), "your forward, the model sees the future"),
        ("model", Transformer(21, 32, 1, 2, causal=False), "causal=True"),
        ("feed_forward", "swiglu", "Its options: gelu"),
    ],
    ids=range(19),
)
def test_a_part_that_would_give_wrong_results_is_refused_before_any_run(config, key, part, message):
    with pytest.raises(UserError, match=message):
        labml_lm.train(config | {key: part})
    assert not Path("logs").exists()


def test_diffusion_takes_parts_that_look_both_ways(config):
    run = labml_lm.train(config | SWAPS, configs=Parts, objective="diffusion")
    assert labml_lm.load(run, configs=Parts, checkpoint="last").evaluate().loss == pytest.approx(
        run.valid.loss, abs=1e-4
    )


class Extended(Transformer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        with torch.random.fork_rng():
            self.unused = nn.Linear(1, 99)  # wide enough to pass for the output layer


class Whole(LMConfigs):
    pass


option(Whole.model, "same")(lambda c: labml_lm.build_transformer(c))
option(Whole.model, "extended")(lambda c: labml_lm.build_transformer(c, Extended))


@pytest.mark.parametrize("model", ["same", "extended"])
def test_our_transformer_as_the_users_own_model_trains_as_it_does(config, model):
    ours, theirs = weights(labml_lm.train(config)), weights(labml_lm.train(config, configs=Whole, model=model))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_auto_sizes_parts_and_models_that_extend_ours_and_no_others(corpus, monkeypatch):
    monkeypatch.setattr("labml_lm.configs.timing.time", type("Clock", (), {"perf_counter": iter(range(999)).__next__}))
    keys, built = {"text": corpus, "max_seconds": 99, "stop_after_steps": 1, "sample_length": 0, "device": "cpu"}, []
    usual = labml_lm.train(keys).config
    assert labml_lm.train(keys, configs=Whole).config == usual | {"model": "same"}
    assert labml_lm.train(keys, configs=Parts, feed_forward="swiglu").config == usual | {"feed_forward": "swiglu"}

    class Other(LMConfigs):
        pass

    option(Other.model, "lstm_")(lambda c: built.append(1) or labml_lm.models.lstm.LSTM(c.n_tokens, 8, 1))
    assert (labml_lm.train(keys, configs=Other).config["preset"], built) == ("small", [1])
    with pytest.raises(UserError, match="preset=auto sizes the built-in"):
        labml_lm.train(keys, configs=Other, preset="auto")


def test_muon_gives_any_model_the_tuned_settings_and_the_run_says_so(config, capsys):
    def settings(run):
        return {key: value for key, value in run.config.items() if key.startswith(("optimizer.", "grad_"))}

    assert settings(labml_lm.train(config, model="lstm", optimizer="Muon")) == settings(labml_lm.train(config))
    assert capsys.readouterr().err.count("Muon at a learning rate of 0.03, linear schedule") == 2


def test_attention_weights_are_those_that_the_model_uses(lm):
    ids, inputs = lm.encode("the old cat"), []
    layer = lm.model.blocks[1].attention
    with (
        layer.out.register_forward_pre_hook(lambda _, given: inputs.append(given[0])),
        layer.qkv.register_forward_hook(lambda _, given, output: inputs.append(output)),
    ):
        plain_log_probs(lm.model, ids)
    values, mixed = (x[0].unflatten(1, (2, -1)).transpose(0, 1) for x in (inputs[0].chunk(3, -1)[2], inputs[1]))
    maps = lm.attention("the old cat")
    assert (maps.shape, maps.layers, "".join(maps.tokens)) == ((2, 2, 11, 11), [0, 1], "the old cat")
    torch.testing.assert_close(maps[1] @ values, mixed)
    assert maps._repr_png_().startswith(b"\x89PNG") and len(copy.deepcopy(maps).plot(layers=1, heads=[0]).axes) == 2
    with pytest.raises(UserError, match="1 to 32 tokens"):
        lm.attention("the cat " * 9)


def test_a_pretrained_models_attention_and_module_are_transformers_own(pretrained):
    original, lm = pretrained["padded"].model, labml_lm.load(pretrained["padded"].name, device="cpu")
    before, maps = lm.score("the old cat").logprob, lm.attention("the old cat")
    torch.testing.assert_close(lm.model.state_dict(), original.state_dict())  # the packed layers too
    assert lm.model.lm_head.weight is lm.model.transformer.wte.weight
    assert lm.score("the old cat").logprob == pytest.approx(before, abs=1e-3)
    lm.model.set_attn_implementation("eager")
    expected = lm.model(torch.tensor([lm.encode("the old cat")]), output_attentions=True).attentions
    torch.testing.assert_close(maps[:], torch.cat(expected), atol=1e-3, rtol=0)
    assert labml_lm.load(pretrained["bert"].name).attention("the old").shape[:2] == (1, 2)


class Holder(nn.Module):
    def __init__(self, n_tokens, head):
        super().__init__()
        self.inner, self.out = Transformer(n_tokens, 8, 1, 2), nn.Linear(8, n_tokens)
        self.inner.head = head or self.inner.head

    def forward(self, data):
        return self.out(self.inner.read(data.T).transpose(0, 1)), None


@pytest.mark.parametrize("head", [None, nn.Identity()], ids=["kept", "replaced"])
def test_the_output_layer_of_a_model_that_holds_ours_is_left_to_adamw(config, head):
    c = LMConfigs()
    c._set_values(config | {"model": Holder(21, head), "n_tokens": 21})
    groups = {p: group for group in c.optimizer.param_groups for p in group["params"]}
    assert (
        not groups[c.model.out.weight]["is_matrix"]
        and groups[c.model.inner.blocks[0].attention.qkv.weight]["is_matrix"]
    )


def test_a_model_of_fixed_size_with_its_own_loaders_needs_no_text():
    class Fixed(LMConfigs):
        def _forward(self):  # a helper's name that must stay the user's
            pass

    option(Fixed.model, "fixed")(lambda c: c.grad_norm_clip and Transformer(10, 8, 1, 2))
    batches = ((torch.ones(4, 2, dtype=torch.long),) * 2,)
    keys = {"train_loader": batches, "valid_loader": batches, "n_tokens": 10, "max_seconds": 9, "stop_after_steps": 2}
    run = labml_lm.train(keys, configs=Fixed, device="cpu")
    assert (run.steps, run.read, run.config["grad_norm_clip"]) == (2, None, 1)
