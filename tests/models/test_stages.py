"""Fine-tuning's short cuts give the loss and the gradients of transformers' plain, padded pass."""

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from support import randomised

from labml_lm.models.huggingface import HuggingFace
from labml_lm.models.unpadding import PrefixTree
from labml_lm.objectives import Autoregressive
from labml_lm.training import chunked_loss
from labml_lm.training.step import ChunkedForward

LLAMA = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {  # with whether each can be read as a tree
    "llama": (LLAMA | {"tie_word_embeddings": True}, True),
    "gpt2": ({"scale_attn_by_inverse_layer_idx": True}, True),
    "gemma2": (LLAMA | {"sliding_window": 6, "final_logit_softcapping": 2.0}, False),
    "bloom": ({}, False),
}
ROWS = [
    [3, 4, 5, 6, 7, 8, 9, 3, 3],
    [3, 4, 5, 9, 9, 1, 0, 0, 0],
    [8, 4, 5, 6, 2, 0, 0, 0, 0],
    [3, 4, 5, 6, 7, 1, 1, 0, 0],
]
SCORED = [(3, 4, 7, 8), (4, 5), (1, 4), (3, 6)]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=6))
def test_a_prefix_tree_has_one_node_for_each_start(rows):
    tokens = torch.tensor([row + [1] * (5 - len(row)) for row in rows])
    tree = PrefixTree.of(tokens, torch.arange(5) == torch.tensor([[len(row) - 1] for row in rows]))
    nodes = {(tuple(row[: t + 1]), int(tree.nodes[b, t])) for b, row in enumerate(rows) for t in range(len(row))}
    assert len(nodes) == len({start for start, _ in nodes}) == len({node for _, node in nodes}) > len(tree.tokens) - 8
    for start, node in nodes:
        b, t = divmod(int(tree.places[node]), tree.nodes.shape[1])
        assert tuple(rows[b][: t + 1]) == start and tree.tokens[node] == start[-1]


def gradients(loss, model):
    model.zero_grad()
    (3 * loss).backward()
    return {name: p.grad.clone() for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "dtype"), [*((name, torch.float32) for name in FAMILIES), ("llama", torch.bfloat16)]
)
def test_the_loss_and_the_gradients_are_those_of_transformers(family, dtype, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_FEWEST_POSITIONS", 5)
    monkeypatch.setitem(chunked_loss._LOGITS_AT_ONCE, "cpu", 1)
    sizes, is_tree = FAMILIES[family]
    config = hf.AutoConfig.for_model(
        family, vocab_size=10, hidden_size=16, num_hidden_layers=2, num_attention_heads=4, **sizes
    )
    inner, ids = randomised(hf.AutoModelForCausalLM.from_config(config)), torch.tensor(ROWS)
    labels = torch.tensor(
        [[token if t in at else -100 for t, token in enumerate(row)] for row, at in zip(ROWS, SCORED, strict=True)]
    )
    plain = inner(ids, labels=labels)
    expected = gradients(plain.loss, inner)

    (model := HuggingFace(inner, None)).find_stages()
    read, n_logits = [], []
    inner.get_input_embeddings().register_forward_hook(lambda _, given, out: read.append(given[0].numel()))
    inner.get_output_embeddings().register_forward_hook(lambda _, given, out: n_logits.append(len(out)))
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        loss, likeliest, target = ChunkedForward(model, Autoregressive(), skips_unscored=True)(
            (ids.T[:-1], labels.T[1:])
        )
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    assert loss.item() == pytest.approx(plain.loss.item(), abs=tolerance)
    torch.testing.assert_close(gradients(loss, inner), expected, atol=tolerance, rtol=tolerance)
    assert max(n_logits) <= 5 and read == [16 if is_tree else 32]
    if dtype == torch.float32:
        assert likeliest[target >= 0].equal(plain.logits.argmax(-1).T[:-1][labels.T[1:] >= 0])
        torch.testing.assert_close(inner(ids).logits, plain.logits)
