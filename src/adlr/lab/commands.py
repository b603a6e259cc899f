"""What the commands that train do, once their options are read."""

import math
from collections.abc import Sequence
from pathlib import Path

from adlr.lab import display, methods, store, weights
from adlr.lab.prepare import prepare
from adlr.lab.resumable import is_resumable
from adlr.lab.settings import Method, Request, Run, Setup, file_name
from adlr.lab.task import Task
from adlr.lab.train import Trainer, best_device


def train(
    request: Request, method: Method, seed: int, out: Path | None, checkpoint_seconds: float
) -> None:
    setup, task = prepare(request)
    methods.require_buildable([method], task.new_model())
    run = Run(setup, method, seed)
    out = out or Path(
        "runs", f"{file_name(setup.data)}_{setup.model}_steps={setup.steps}_{run.name}"
    )
    with store.claim(out, "train", [run]):
        if result := store.read_result(out):
            display.note("This run is finished already. Delete its folder to train it again.")
        else:
            seconds = _between_checkpoints(request, setup, task, checkpoint_seconds)
            trainer = Trainer(run, task, best_device())
            if checkpoint := store.read_checkpoint(out):
                trainer.restore(checkpoint)
            with display.run_bar(run) as show:
                while not trainer.finished:
                    trainer.advance(seconds, show)
                    if not trainer.finished:
                        store.write(out / store.CHECKPOINT, trainer.checkpoint())
            if not trainer.diverged:
                with trainer.evaluating():
                    store.write(out / store.WEIGHTS, weights.serialise(trainer.model, setup.model))
            store.write_result(out, result := trainer.result())
    display.print_result(result, out / store.RESULT)


def compare(
    request: Request,
    cells: Sequence[Method],
    seeds: int,
    out: Path,
    checkpoint_seconds: float,
    scheduler: str | None,
    workers: int | None,
    estimate: bool,
) -> None:
    # Dask is slow to import, but must come before a task's folder, whose files could shadow it.
    from adlr.lab import cluster, sweep

    setup, task = prepare(request)
    methods.require_buildable(cells, task.new_model())
    runs = [Run(setup, method, seed) for seed in range(seeds) for method in cells]
    with store.claim(out, "compare", runs):
        if not (left := sweep.unfinished(runs, out)):
            return
        seconds = _between_checkpoints(request, setup, task, checkpoint_seconds)
        count = min(len(left), workers or cluster.default_workers(task))
        with cluster.connect(scheduler, count) as client:
            study = sweep.Sweep(client, task)
            if not study.workers():
                display.note(f"Waiting for a worker to join {scheduler}.")
            if estimate:
                display.print_estimate(len(left), study.estimate(left, out), study.workers())
            with display.sweep_bar(len(left), setup.steps) as show:
                study.finish(left, out, seconds, show)


def _between_checkpoints(request: Request, setup: Setup, task: Task, wanted: float) -> float:
    if not request.task or is_resumable(setup, task):
        return wanted
    display.note(
        "This task keeps state outside its model's state_dict, so its runs get no checkpoints: "
        "one that is stopped starts again. Keep that state in a buffer of the model to have them."
    )
    return math.inf
