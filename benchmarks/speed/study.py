"""What a study costs beyond its training: `python -m benchmarks.speed.study`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from adlr.lab.study import store


def timed(*arguments):
    start = time.perf_counter()
    command = [sys.executable, "-m", "adlr", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def study(flags):
    """Seconds for the whole command, for training within it, and for the report alone."""
    with tempfile.TemporaryDirectory() as out:
        whole = timed("compare", *flags.split(), "--out", out)
        training = sum(result["seconds"] for result in store.find_study(Path(out)).results.values())
        return whole, training, timed("report", out)


def main(workers: bool = True, overhead: bool = True):
    for seeds in (4, 40) * workers:
        one, two = (study(f"--seeds {seeds} --workers {count}")[0] for count in (1, 2))
        print(f"{seeds} seeds: one worker {one:.1f} s, two {two:.1f} s: {one / two:.2f}x")
    for seeds in (100, 1_000) * overhead:
        cells = "--optimizer adlr:caffe --optimizer sgd --optimizer adam --no-search"
        whole, training, report = study(f"{cells} --steps 1 --seeds {seeds} --workers 2")
        print(
            f"{12 * seeds:,} runs of one step: {whole - training / 2:.1f} s beyond the training; "
            f"the report alone {report:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
