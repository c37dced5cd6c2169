"""Runs notebooks, and stores their outputs without this clone's path. `make notebooks` calls it."""

import sys
from pathlib import Path

import nbclient
import nbformat

for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=path.parent, coalesce_streams=True, record_timing=False, store_widget_state=False)
    text = nbformat.writes(notebook).replace(f"{path.resolve().parent.parent}/", "")
    path.write_text(text + "\n", encoding="utf-8")
