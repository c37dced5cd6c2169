"""TensorBoard and Weights & Biases. Both get the same metrics, and the same tables of samples."""

import os
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError, import_extra
from ..escaping import printable

Table = list[dict[str, Any]]
# By default W&B also takes git's remotes and changes, the script, the command line, the packages and the machine.
_NOTHING_ELSE = {
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "host": "local",
    "symlink": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class TensorBoard:
    """Writes the events itself: TensorBoard's own writer would put the machine's name into the file's."""

    def __init__(self, folder: Path, config: Mapping[str, Any], first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        (folder / "tensorboard").mkdir(exist_ok=True)
        file = (folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}").open("xb", buffering=0)
        self.records, self.summary = RecordWriter(file), summary
        self._add(0, file_version="brain.Event:2")
        if first_step:  # hides what a killed run wrote after its checkpoint
            self._add(first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._add(step, summary=self.summary.scalar(name, value))

    def table(self, step: int, name: str, rows: Table) -> None:
        text = "\n\n".join("\n".join(f"{column}: {cell}" for column, cell in row.items()) for row in rows)
        self._add(step, summary=self.summary.text(name, textwrap.indent(printable(text), "    ")))  # not as Markdown

    def close(self) -> None:
        self.records.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, config: Mapping[str, Any], first_step: int) -> None:
        self.wandb = import_extra("wandb", "wandb")
        self.starts_service = "WANDB_SERVICE" not in os.environ  # if it is there, the caller uses W&B too
        try:
            self.run = self.wandb.init(
                project=folder.parent.name,
                id=folder.name,
                resume="allow",
                dir=folder,
                config=dict(config),
                reinit="create_new",
                settings=self.wandb.Settings(console="off", quiet=True, **_NOTHING_ELSE),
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
        if self.starts_service:
            self.wandb.teardown()


WRITERS: dict[str, type[TensorBoard | WeightsAndBiases]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
