"""Finished runs, one JSON line each, so that no run is made twice."""

import json
import math
import sys
import time
from pathlib import Path

from benchmarks.quality.training import Score

PATH = Path(__file__).with_name("results.jsonl")
KEY = ("workload", "optimizer", "rate", "seed")


def _score(row):
    return Score(math.inf if row["loss"] is None else row["loss"], row.get("accuracy"))


def read():
    rows = map(json.loads, PATH.read_text().splitlines()) if PATH.exists() else ()
    return {tuple(row[k] for k in KEY): _score(row) for row in rows}


def cached(known, key, compute):
    if key not in known:
        known |= read()  # another process may have made the run since
    if key not in known:
        start, row = time.process_time(), dict(zip(KEY, key, strict=True))
        for name, value in compute()._asdict().items():
            if value is not None:
                row[name] = float(f"{value:.6g}") if math.isfinite(value) else None
        with PATH.open("a") as file:
            print(json.dumps(row | {"seconds": round(time.process_time() - start, 1)}), file=file)
        known[key] = _score(row)
        print(*key, *known[key], file=sys.stderr)
    return known[key]


def forget(workloads, optimizers):
    def stale(row):
        return row["workload"] in workloads and row["optimizer"] in optimizers

    lines = PATH.read_text().splitlines(keepends=True)
    PATH.write_text("".join(line for line in lines if not stale(json.loads(line))))
