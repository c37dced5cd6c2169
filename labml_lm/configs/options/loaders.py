"""The options for the training and validation loaders. The kind of data makes the batches."""

from labml.configs import option

from ...data_kinds import PlainText
from ...text.loaders import Loader, Order
from ..budget import affordable_valid_tokens, valid_batch_size
from ..keys import LMConfigs
from ..resolution import resolution


@option(LMConfigs.train_loader)
def shuffled_train_loader(c: LMConfigs) -> Loader:
    order = Order(c.reshuffle_after, c.dataloader_shuffle_with_replacement)
    return resolution(c).data.train_loader(c.seq_len, c.batch_size, c.seed, order)


@option(LMConfigs.train_loader)
def sequential_train_loader(c: LMConfigs) -> Loader:
    data = resolution(c).data
    assert isinstance(data, PlainText)  # the other kinds refuse this option
    return data.sequential_loader(c.seq_len, c.batch_size)


@option(LMConfigs.valid_tokens)
def _affordable_tokens(c: LMConfigs) -> int:
    return affordable_valid_tokens(c)


@option(LMConfigs.valid_loader)
def shuffled_valid_loader(c: LMConfigs) -> Loader:
    return resolution(c).data.valid_loader(c.seq_len, valid_batch_size(c), c.valid_tokens, sequential=False)


@option(LMConfigs.valid_loader)
def sequential_valid_loader(c: LMConfigs) -> Loader:
    return resolution(c).data.valid_loader(c.seq_len, valid_batch_size(c), c.valid_tokens, sequential=True)
