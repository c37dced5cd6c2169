"""transformers' Llama, from scratch. llama.cpp and most other engines run it, which they cannot do with our own."""

from torch import Tensor, nn

from .huggingface import HuggingFace, transformers


class Llama(HuggingFace):
    """It starts as the built-in transformer does, so that the same recipe suits it."""

    pointer = None

    def __init__(
        self, n_tokens: int, d_model: int, n_layers: int, n_heads: int, d_ff: int, dropout: float, seq_len: int
    ) -> None:
        config = transformers.LlamaConfig(
            vocab_size=n_tokens, hidden_size=d_model, intermediate_size=d_ff, num_hidden_layers=n_layers,
            num_attention_heads=n_heads, attention_dropout=dropout, max_position_embeddings=seq_len,
            rope_parameters={"rope_type": "default", "rope_theta": 10_000.0}, rms_norm_eps=1e-6,
            tie_word_embeddings=False, bos_token_id=None, eos_token_id=None,
        )  # fmt: skip
        super().__init__(transformers.LlamaForCausalLM(config), None)
        self.max_window = None  # RoPE has no last position
        self.find_stages()  # before any weight is zero, which would hide a difference
        for name, layer in self.inner.named_modules():
            if isinstance(layer, nn.Linear):
                is_zero = name.endswith(("o_proj", "down_proj", "lm_head"))
                nn.init.normal_(layer.weight, std=0 if is_zero else layer.in_features**-0.5)
        nn.init.normal_(self.inner.get_input_embeddings().weight)

    @property
    def head(self) -> nn.Module:
        return self.inner.lm_head

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)
