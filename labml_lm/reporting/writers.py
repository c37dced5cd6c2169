"""TensorBoard and Weights & Biases. Both get the same metrics, and the same tables of samples."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..console import printable
from ..errors import UserError, import_extra

Table = list[dict[str, Any]]


class TensorBoard:
    def __init__(self, folder: Path, config: Mapping[str, Any], first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step + 1 if first_step else None)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def table(self, step: int, name: str, rows: Table) -> None:
        text = "\n\n".join("\n".join(f"{column}: {cell}" for column, cell in row.items()) for row in rows)
        self.writer.add_text(name, textwrap.indent(printable(text), "    "), step)  # as code, not as Markdown

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, config: Mapping[str, Any], first_step: int) -> None:
        self.wandb = import_extra("wandb", "wandb")
        try:
            self.run = self.wandb.init(
                project=folder.parent.name,
                id=folder.name,
                resume="allow",
                dir=folder,
                config=dict(config),
                reinit="create_new",
                settings=self.wandb.Settings(
                    console="off", quiet=True, disable_git=True
                ),  # git remotes may hold passwords
            )
        except self.wandb.Error as error:
            raise UserError(
                f"Weights & Biases cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self.run.define_metric("*", step_metric="tokens")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({**values, "tokens": step})

    def table(self, step: int, name: str, rows: Table) -> None:
        table = self.wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        self.run.log({name: table, "tokens": step})

    def close(self) -> None:
        self.run.finish()


WRITERS: dict[str, type[TensorBoard | WeightsAndBiases]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
