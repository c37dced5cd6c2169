"""A comparison's table as HTML, Markdown and CSV. In each, the user's values stay text."""

import base64
import csv
import html
import io
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..escaping import one_line
from ..storage import check_writable, refuse_to_overwrite

# By these, a file of ours is known from any other.
_TABLE_MARKS = {".csv": rb"mean,std,difference,difference_low,difference_high,", ".md": rb"\| std \| from the best \|"}
PICTURES = (".png", ".svg", ".pdf", ".jpg")


def spelt(value: Any) -> str:
    """A key's value. A function is known by its name."""
    if isinstance(value, float):
        return f"{value:.10g}"
    return getattr(value, "__name__", None) or (type(value).__name__ if hasattr(value, "state_dict") else str(value))


def label(keys: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={spelt(value)}" for key, value in keys.items())


def check_destination(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if (suffix := path.suffix.lower()) in PICTURES:
        from ..reporting.plots import refuse_other_picture

        refuse_other_picture(path)
    elif suffix in _TABLE_MARKS:
        refuse_to_overwrite(path, _TABLE_MARKS[suffix], "a comparison")
    else:
        raise UserError(f"Cannot write a comparison as {path.name}. Use .csv, .md, .png, .svg or .pdf.")
    check_writable(path)
    return path


def as_html(cells: list[list[str]], notes: list[str], png: bytes) -> str:
    def row(tag: str, texts: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    table, text = row("th", cells[0]) + "".join(row("td", each) for each in cells[1:]), map(html.escape, notes)
    picture = f'<img alt="Mean validation curves" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{table}</table><p>{"<br>".join(text)}</p>{picture}</div>'


def as_markdown(cells: list[list[str]], notes: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*|<>\[\]$~&]|\b_|_\b", r"\\\g<0>", text)

    head, *body = ([escaped(cell) for cell in row] for row in cells)
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]
    return "\n".join([*lines, "", *(f"- {escaped(note)}" for note in notes)]) + "\n"


def as_csv(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, int | float | None):
            return "" if isinstance(value, float) and not math.isfinite(value) else value
        return re.sub(r"^(?=[=+\-@])", "'", one_line(spelt(value)))  # or a spreadsheet would run it as a formula

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [rows[0], *(map(cell, row.values()) for row in rows)]
    )
    return text.getvalue()
