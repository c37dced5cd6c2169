from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from support import randomised

import labml_lm
from labml_lm.models.head import Head

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.tensor([[5, 9, 7, 30, 4]])


def bart():
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=50, d_model=16, **sizes))
    model.final_logits_bias.normal_()
    return model


MODELS = {
    "capped": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**SIZES, num_key_value_heads=1, final_logit_softcapping=2.0)
    ),
    "divided": lambda: hf.GraniteForCausalLM(hf.GraniteConfig(**SIZES, logits_scaling=3.0)),
    "multiplied": lambda: hf.CohereForCausalLM(hf.CohereConfig(**SIZES, logit_scale=0.25, eos_token_id=1)),
    "biased": bart,
    "masked": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**SIZES)),
}


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_the_output_layer_waits_until_it_is_needed(kind):
    model = randomised(MODELS[kind]())
    head = Head(model, lambda: model(IDS[:, :2]))
    states = head.states(IDS)
    assert states.shape == (1, 5, 16)
    torch.testing.assert_close(head.logits(states[0]), model(IDS).logits[0])


@torch.no_grad()
def test_a_model_that_does_something_else_to_its_logits_runs_whole():
    class Sharpened(hf.LlamaForCausalLM):
        def forward(self, *arguments, **keywords):
            output = super().forward(*arguments, **keywords)
            output.logits = output.logits**3
            return output

    model = randomised(Sharpened(hf.LlamaConfig(**SIZES)))
    head = Head(model, lambda: model(IDS[:, :2]))
    torch.testing.assert_close(head.logits(head.states(IDS)[0]), model(IDS).logits[0])


def test_threads_share_one_model(pretrained):
    lm = labml_lm.load(pretrained["gpt2"].name, device="cpu")

    def sample(seed):
        return lm.generate("the", max_new_tokens=30, seed=seed).tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(8))) == list(map(sample, range(8)))
