"""Finished runs, one JSON line each, so that no run is made twice."""

import json
import math
import sys
import time
from pathlib import Path

PATH = Path(__file__).with_name("results.jsonl")
KEY = ("workload", "optimizer", "rate", "seed")


def read():
    rows = map(json.loads, PATH.read_text().splitlines()) if PATH.exists() else ()
    return {tuple(row[k] for k in KEY): row["loss"] or math.inf for row in rows}


def cached(known, key, compute):
    if (loss := known.get(key)) is None:
        start = time.process_time()
        loss = known[key] = float(f"{compute():.6g}")
        row = dict(zip(KEY, key, strict=True), loss=loss if math.isfinite(loss) else None)
        with PATH.open("a") as file:
            print(json.dumps(row | {"seconds": round(time.process_time() - start, 1)}), file=file)
        print(*key, loss, file=sys.stderr)
    return loss


def forget(workloads, optimizers):
    def stale(row):
        return row["workload"] in workloads and row["optimizer"] in optimizers

    lines = PATH.read_text().splitlines(keepends=True)
    PATH.write_text("".join(line for line in lines if not stale(json.loads(line))))
