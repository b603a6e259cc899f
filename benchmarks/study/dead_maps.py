"""Why `caffe` stays behind from 1e-2: `python -m benchmarks.study.dead_maps`."""

import torch
import typer

from adlr.lab.randomness import CPU
from adlr.lab.run.trainer import Trainer
from adlr.lab.settings import Method, Request, Run
from adlr.lab.tasks.prepare import prepare

CASES = (
    ("paper", "bfloat16", 1e-3),
    ("paper", "bfloat16", 1e-2),
    ("paper", "float32", 1e-2),
    ("paper-max-pool", "bfloat16", 1e-2),
)
PICTURES = 1_000


@torch.no_grad()
def dead_maps(model, pictures):
    """Those of the second convolution that no picture turns on."""
    seen = []
    with model.conv2.register_forward_hook(lambda _, __, maps: seen.append(maps.amax((0, 2, 3)))):
        model(pictures)
    return int((seen[0] <= 0).sum())


def main(data: str = "cifar10", steps: int = 1_000, seeds: int = 3):
    torch.set_num_threads(1)
    for model, precision, rate in CASES:
        setup, job, *_ = prepare(
            Request(data, model, steps=steps, precision=precision, tests=1), CPU
        )
        counts = []
        for seed in range(seeds):
            list(
                (
                    trainer := Trainer(Run(setup, Method("adlr", "caffe", rate), seed), job, CPU)
                ).train()
            )
            counts.append(dead_maps(trainer.model, job.columns["test"].data[0][:PICTURES]))
        print(f"{model} in {precision} from {rate:.0e}: {counts} of 32 maps are dead", flush=True)


if __name__ == "__main__":
    typer.run(main)
