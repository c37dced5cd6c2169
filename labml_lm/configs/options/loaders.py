"""The options for the training and validation loaders."""

from labml.configs import option

from ...errors import UserError
from ...text.cache import Tokens
from ...text.loaders import Loader, SequentialLoader, ShuffledLoader, ValidLoader
from ...text.pairs import PairLoader, PairTable
from ..budget import affordable_valid_tokens, valid_batch_size
from ..trainer import LMConfigs


def _tokens(c: LMConfigs, split: str) -> Tokens:
    text = c._own_dataset()
    tokens, needed = text.tokens(split), c.seq_len + 1 if split == "train" and not c._is_pairs() else 2
    if len(tokens) < needed:
        remedy = "Use more text, or a smaller seq_len." if split == "train" else "Use more text, or set valid_text."
        raise UserError(
            f"The text is empty or too short: {text.corpus(split).name} has {len(tokens)} tokens, "
            f"and needs {needed}. {remedy}"
        )
    return tokens


def pair_table(c: LMConfigs, split: str) -> PairTable:
    tokens, end_id = _tokens(c, split), c._own_dataset().tokenizer.end_id
    assert end_id is not None
    table = PairTable(tokens, end_id, c._setting("objective") == "diffusion")
    table.check_lengths(c._setting("seq_len"), c._own_dataset().corpus(split))
    return table


@option(LMConfigs.train_loader)
def shuffled_train_loader(c: LMConfigs) -> Loader:
    if c._is_pairs():
        return PairLoader(pair_table(c, "train"), c.batch_size, c.seed)
    return ShuffledLoader(_tokens(c, "train"), c.seq_len, c.batch_size, c.seed, c.dataloader_shuffle_with_replacement)


@option(LMConfigs.train_loader)
def sequential_train_loader(c: LMConfigs) -> Loader:
    return SequentialLoader(_tokens(c, "train"), c.seq_len, c.batch_size)


@option(LMConfigs.valid_tokens)
def _affordable_tokens(c: LMConfigs) -> int:
    return affordable_valid_tokens(c)


def _valid_loader(c: LMConfigs, sequential: bool) -> Loader:
    if c._is_pairs():
        return PairLoader(pair_table(c, "valid"), valid_batch_size(c), None, c.valid_tokens)
    return ValidLoader(_tokens(c, "valid"), c.seq_len, valid_batch_size(c), c.valid_tokens, sequential)


@option(LMConfigs.valid_loader)
def shuffled_valid_loader(c: LMConfigs) -> Loader:
    return _valid_loader(c, sequential=False)


@option(LMConfigs.valid_loader)
def sequential_valid_loader(c: LMConfigs) -> Loader:
    return _valid_loader(c, sequential=c._setting("objective") != "diffusion")  # which must not see padding
