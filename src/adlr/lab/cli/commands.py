"""What the commands that train do, once their options are read."""

import pickle
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from adlr.lab import weights
from adlr.lab.cli import display
from adlr.lab.errors import InputError
from adlr.lab.run import methods
from adlr.lab.run.trainer import Trainer, device_named
from adlr.lab.settings import Request, Run, file_name
from adlr.lab.study import contest, search, store
from adlr.lab.study.workers import Processes, Terms, Workers, count_that_fits
from adlr.lab.tasks.prepare import Prepared, prepare
lazy from adlr.lab.study.cluster import Cluster


class Where(NamedTuple):
    device: str | None = None
    workers: int | None = None
    scheduler: str | None = None
    checkpoint_seconds: float = 30


def train(
    request: Request, entry: methods.Entry, seed: int, out: Path | None, where: Where
) -> None:
    setup, job, model, description = prepare(request, device := device_named(where.device))
    display.note(description)
    (entry,) = methods.tried([entry], model, setup)
    run = Run(setup, replace(entry.method, lr=entry.rates[0]), seed)
    name = f"{file_name(setup.data)}_{setup.model}_steps={setup.steps}_{run.name}"
    out, built_in = out or Path("runs", name), run.method.optimizer in methods.KNOWN
    with store.claim(out, "train", setup, [run]) as study:
        if study.foreign or (study.results and run not in study.results and not built_in):
            raise InputError(f"{out} holds other work, made by other code: choose another --out")
        if result := next(iter(study.results.values()), None):
            when = "already" if run in study.results else "already, by an earlier version"
            display.note(f"This run is finished {when}. Delete its folder to train it again.")
        else:
            saved = store.read_checkpoint(out)
            trainer = Trainer.resumed(run, job, device, saved, any_code=built_in)
            with display.run_bar(trainer) as show:
                for news in trainer.train(where.checkpoint_seconds):
                    if news.checkpoint:
                        store.write(out / store.CHECKPOINT, news.checkpoint)
                    show(news)
            if not trainer.diverged:
                with trainer.finished_model() as finished:
                    store.write(out / store.WEIGHTS, weights.serialise(finished, setup.model))
            store.write_result(out, result := trainer.result())
    display.print_result(result, setup, out / store.RESULT)


def compare(
    request: Request, entries: Sequence[methods.Entry], seeds: int, out: Path, where: Where
) -> None:
    import_module("distributed")  # before a task's folder, whose files could shadow it
    prepared = prepare(request, device_named(None if where.scheduler else where.device))
    display.note(prepared.description)
    run_study(prepared, entries, seeds, out, where)


def run_study(
    prepared: Prepared, entries: Sequence[methods.Entry], seeds: int, out: Path, where: Where
) -> store.Study:
    """Makes the runs that the folder lacks."""
    setup, job, model, _ = prepared
    entries = methods.tried(entries, model, setup)
    if setup.search and not setup.validation:
        raise InputError("a search needs a validation split: give one, or add --no-search")
    with store.claim(out, "compare", setup, []) as study:
        wanted = partial(search.wanted, setup, entries, seeds, study.results)
        store.plan(out, study, left := wanted())
        if left:
            terms = Terms(pickle.dumps(job), where.device, where.checkpoint_seconds)
            size = sum(weight.nbytes for weight in model.parameters())
            count = where.workers or count_that_fits(terms, size)
            most = count if setup.search else len(left)
            workers: Workers = (
                Cluster(where.scheduler, terms)
                if where.scheduler
                else Processes(min(count, most), terms)
            )
            with closing(workers), display.study_bar(workers) as show:
                if not workers.count():
                    display.note(f"Waiting for a worker to join {where.scheduler}.")
                contest.finish(study, out, wanted, workers, show)
    return study
