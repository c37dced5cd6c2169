"""The built-in LSTM."""

from dataclasses import dataclass

from torch import Tensor, nn

State = tuple[Tensor, Tensor]  # each [n_layers, batch, d_model]


@dataclass
class LSTMCache:
    state: State | None = None

    def select(self, rows: Tensor) -> LSTMCache:
        return LSTMCache(self.state and (self.state[0][:, rows], self.state[1][:, rows]))


class LSTM(nn.Module):
    def __init__(self, n_tokens: int, d_model: int, n_layers: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(n_tokens, d_model)
        self.dropout = nn.Dropout(dropout)
        self.lstm = nn.LSTM(d_model, d_model, n_layers, dropout=dropout if n_layers > 1 else 0)
        self.head = nn.Linear(d_model, n_tokens)

    def _hidden(self, data: Tensor, state: State | None) -> tuple[Tensor, State]:
        hidden, new_state = self.lstm(self.dropout(self.embedding(data)), state)
        return self.dropout(hidden), new_state

    def forward(self, data: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        hidden, state = self._hidden(data, state)
        return self.head(hidden), state

    def read(self, tokens: Tensor, cache: LSTMCache | None = None) -> Tensor:
        cache = cache or LSTMCache()
        hidden, cache.state = self._hidden(tokens.T, cache.state)
        return hidden.transpose(0, 1)
