from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labml_lm.text.batching import batches_by_length
from labml_lm.text.cache import Tokens
from labml_lm.text.loaders import Order, SequentialLoader, ShuffledLoader, ValidLoader, Windows
from labml_lm.text.pairs import PairLoader, PairTable


def targets_of(batches):
    return [value for _, target in batches for value in target[target >= 0].tolist()]


@given(st.integers(2, 300), st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_validation_has_every_target_once(length, seq_len, batch_size, sequential):
    loader = ValidLoader(Tokens(np.arange(length)), seq_len, batch_size, None, sequential)
    assert len(list(loader)) == len(loader)
    assert sorted(targets_of(loader)) == list(range(1, length))
    assert all(torch.equal(data[target >= 0] + 1, target[target >= 0]) for data, target in loader)


@given(st.integers(2, 200), st.integers(1, 30), st.integers(0, 29))
def test_windows_score_every_target_once_with_their_history(length, seq_len, context):
    windows = Windows(Tokens(np.arange(length)), seq_len, context % seq_len)
    _, target = windows.rows(np.arange(len(windows)))
    assert target[target >= 0].tolist() == list(range(1, length))
    assert (target >= 0).sum(1).tolist() == windows.target_counts().tolist()
    assert (target[1:, : context % seq_len] < 0).all()


def test_a_cap_takes_a_fixed_subset_from_all_over():
    loader = ValidLoader(Tokens(np.arange(10_000)), 10, 4, 500, False)
    assert loader.is_capped
    assert len(targets_of(loader)) == 500
    assert max(targets_of(loader)) > 9000


@given(st.integers(50, 300), st.integers(1, 20), st.integers(1, 9), st.integers(0, 5))
def test_training_loaders_shift_by_one_and_can_start_anywhere(length, seq_len, batch_size, start):
    tokens = Tokens(np.arange(length))
    for loader in (
        ShuffledLoader(tokens, seq_len, batch_size, 0, Order()),
        SequentialLoader(tokens, seq_len, batch_size),
    ):
        batches = list(loader.epoch(1))
        assert len(batches) == len(loader)
        assert all(torch.equal(data + 1, target) and data.shape[1] == batch_size for data, target in batches)
        assert targets_of(loader.epoch(1, start)) == targets_of(batches[start:])
        assert len(set(targets_of(batches))) >= length - 2 * seq_len - batch_size


@pytest.mark.parametrize("epoch", [0, 4, 9, 25, 26, 27])
def test_until_the_reshuffling_most_tokens_come_back_after_one_epoch_at_another_place_in_their_window(epoch):
    loader = ShuffledLoader(Tokens(np.arange(4001)), 20, 4, 1, Order(reshuffle_after=27))
    before, after = (
        {
            token: (step, place)
            for step, (data, _) in enumerate(loader.epoch(number))
            for place, row in enumerate(data.tolist())
            for token in row
        }
        for number in (epoch, epoch + 1)
    )
    shared = before.keys() & after.keys()
    same_step, same_place = np.mean([np.equal(before[token], after[token]) for token in shared], 0)
    assert (same_step > 0.88 and same_place < 0.01) if epoch < 26 else same_step < 0.1
    assert abs(np.corrcoef([*before], [step for step, _ in before.values()])[0, 1]) < 0.2


def test_pairs_score_the_target_alone_and_group_by_length():
    lengths = np.random.default_rng(0).integers(1, 30, 200)
    ids = np.concatenate([[1] * n + [0] + [2] * n + [0] for n in lengths])
    batches = list(PairLoader(PairTable(Tokens(ids), 0), 10, seed=0))
    assert sorted(targets_of(batches)) == [0] * 200 + [2] * lengths.sum()
    assert sum(data.numel() for data, _ in batches) < 1.1 * len(ids)


@given(st.lists(st.integers(0, 40), max_size=60), st.integers(1, 100), st.booleans())
def test_batches_by_length_hold_each_row_once_and_are_full(lengths, limit, keeps_order):
    expected = list(range(len(lengths))) if keeps_order else sorted(range(len(lengths)), key=lengths.__getitem__)
    sizes = {"max_rows": len, "max_tokens": lambda batch: len(batch) * max(lengths[i] for i in batch)}
    for name, size in sizes.items():
        batches = [batch.tolist() for batch in batches_by_length(lengths, keeps_order=keeps_order, **{name: limit})]
        assert [i for batch in batches for i in batch] == expected
        assert all(size(batch) <= limit or len(batch) == 1 for batch in batches)
        assert all(size([*batch, after[0]]) > limit for batch, after in pairwise(batches))
