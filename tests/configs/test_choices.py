"""Resolving is a pure function of the user's choices, so these need no config object and no text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from labml.configs import aggregate, option

import labml_lm
from labml_lm import LMConfigs, UserError
from labml_lm.configs.choices import Choices, resolve
from labml_lm.configs.presets import LENGTHS, SMALL, layered

SOME_LENGTHS = st.dictionaries(st.sampled_from(LENGTHS), st.integers(1, 9))


@given(SOME_LENGTHS.filter(bool), st.sampled_from(["tiny", "small", "base", None]), st.booleans())
def test_the_users_lengths_are_the_only_ones(lengths, preset, has_presets):
    values = resolve(Choices(lengths | {"preset": preset}, has_presets=has_presets))
    assert {name: values[name] for name in LENGTHS if values[name]} == lengths


@given(SOME_LENGTHS, SOME_LENGTHS)
def test_an_upper_config_replaces_all_lengths_or_none(below, above):
    assert layered(below | {"seed": 1}, above) == (above or below) | {"seed": 1}


def test_the_objective_the_data_and_the_model_each_change_the_recipe():
    def changes(**chosen):
        plain, changed = (resolve(Choices({"preset": "small"} | each)) for each in ({}, chosen))
        return {name: value for name, value in changed.items() if value != plain.get(name)}

    assert changes(objective="diffusion")["epochs"] == 4 * SMALL["epochs"]
    assert changes(source="a", objective="diffusion")["epochs"] == 8 * SMALL["epochs"]
    assert changes(objective="diffusion")["mask_skew"] == 1
    assert "mask_skew" not in changes(source="a", objective="diffusion") | changes(model="hf:a", objective="diffusion")
    assert changes(model="lstm")["train_loader"] == "sequential_train_loader"
    assert changes(model="lstm", source="a")["train_loader"] == "shuffled_train_loader"
    assert changes(model="hf:a")["tokenizer"] == "hf:a"


def test_labmls_aggregates_and_set_default_count_as_choices():
    class Configs(LMConfigs):
        size: str = "narrow"

    aggregate(Configs.size, "narrow", (Configs.d_model, 16))
    aggregate(Configs.size, "wide", (Configs.d_model, 48))
    narrow, wide = Configs(), Configs()
    wide.size, wide.preset = "wide", "tiny"
    wide.set_default(Configs.seq_len, func=lambda: 2 * wide.d_model)
    assert (narrow.d_model, wide.d_model, wide.seq_len) == (16, 48, 96)


def test_auto_serves_a_users_option_that_needs_its_result(corpus):
    class Configs(LMConfigs):
        pass

    option(Configs.batch_size, "by_length")(lambda c: 256 // c.seq_len)
    run = labml_lm.train(configs=Configs, text=corpus, max_seconds=60, stop_after_steps=1, sample_length=0)
    assert (run.config["preset"], run.tokens) == ("auto", 256)

    option(Configs.text, "sized")(lambda c: c.seq_len)
    with pytest.raises(UserError, match="auto chooses seq_len from the text"):
        labml_lm.train(configs=Configs)


@pytest.mark.parametrize("kind", [{"chosen": {"source": "a"}}, {"chosen": {}, "is_chat": True}], ids=["pairs", "chats"])
def test_pairs_and_chats_draw_more_tokens_also_when_they_follow_a_run_on_text(kind):
    on_text = resolve(Choices({"preset": "small"})) | {"init_from": None}
    first, further = resolve(Choices(**kind)), resolve(Choices(**kind, origin=on_text))
    assert first["sampled_softmax"] == further["sampled_softmax"] > on_text["sampled_softmax"]
    assert resolve(Choices(**kind, origin=on_text | {"sampled_softmax": 0}))["sampled_softmax"] == 0
