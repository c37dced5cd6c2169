"""Runs the benchmarks, and prints the tables of docs/benchmarks.md. Nothing else should be running."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import corners
import decoding
import fine_tuning
import gpu
import grids
import race
import retrieval
import scale
import translation
import words
from harness import Bench

CPU = [
    race.race, race.race_long, words.penn_treebank, words.penn_treebank_long, words.subwords,
    race.overheads, race.other_texts, race.automatic, race.diffusion,
    decoding.generation, decoding.smollm2, decoding.long_texts, decoding.scoring,
    retrieval.new_text, retrieval.knn, retrieval.ten_million_keys,
    translation.pretrained, translation.datastore, translation.from_scratch, scale.gigabyte, corners.commands,
    grids.grid, fine_tuning.chats, fine_tuning.long_chats, fine_tuning.lambada,
]  # fmt: skip
SUITES = {suite.__name__: suite for suite in [*CPU, gpu.gpu]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of corpora that data/README.md describes")
    parser.add_argument("suites", nargs="*", help=f"by default all but gpu: {', '.join(SUITES)}")
    parser.add_argument("--scratch", type=Path, help="keep the runs and the yardstick here, to go on later")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (arguments.scratch or Path(temporary)).resolve()
        scratch.mkdir(exist_ok=True)
        bench = Bench(arguments.data.resolve(), scratch, Path(__file__).resolve().parent.parent / "docs/images")
        with contextlib.chdir(scratch):
            for suite in [SUITES[name] for name in arguments.suites] or CPU:
                print(f"\n### `{suite.__name__}`\n\n| Work | labml_lm | Peer |\n|---|---|---|", flush=True)
                for row in suite(bench):
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
