"""Cost at ten times the weights and the tensors: `python -m benchmarks.speed.scaling`."""

import pandas as pd
import torch

from benchmarks.speed.step import measure

NAMES = ["fused SGD", "AdLR", "AdLR paper", "AdLR caffe", "fused AdamW", "AdLRAdamW"]
# Even the smaller models lie beyond the processor's caches, or the caches would be measured.
GROWTHS = {
    "weights": ([(512, 256)] * 100, [(512, 2_560)] * 100, NAMES),
    "tensors": ([(8, 768)] * 1_000, [(8, 768)] * 10_000, [*NAMES, "AdLRMuon"]),
    "weights, in more matrices": ([(256, 256)] * 40, [(256, 256)] * 400, ["AdLRMuon"]),
}


def cost(shapes, names):
    table = pd.DataFrame(measure(shapes, torch.float32, names, patience=5)).set_index("optimizer")
    count = sum(rows * columns for rows, columns in shapes)
    memory = count * (table["state / weights"] + table["peak / weights"])
    return pd.DataFrame({"time": table["ms"], "memory": memory})


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    for growth, (small, large, names) in GROWTHS.items():
        table = (cost(large, names) / cost(small, names)).to_markdown(floatfmt=".1f")
        print(f"\nTen times the {growth}\n\n{table}", flush=True)
