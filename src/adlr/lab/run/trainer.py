"""One run, from its start or a checkpoint to its end."""

import math
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

import adlr
from adlr.evaluation import ready_to_evaluate
from adlr.lab import randomness
from adlr.lab.errors import InputError
from adlr.lab.results import FORMAT, Curve, Result, score
from adlr.lab.run import checkpoint, methods
from adlr.lab.settings import Run
from adlr.lab.tasks.batches import Batches, each
from adlr.lab.tasks.job import Job, new_model
from adlr.lab.tasks.models.classifier import Classifier
from adlr.lab.tasks.objective import CHANCE, Objective
from adlr.lab.tasks.splits import Columns, Split
from adlr.notices import NonFiniteGradientError
from adlr.validation import end_on_best

LOG_POINTS = 100
STUCK = (10, 0.05)  # skipped steps, and their part of all so far, that mark divergence
NORM_BATCHES = 50  # for batch norm's statistics of averaged weights
NEWS_SECONDS = 1.0
SAVED = ("step_count", "seconds", "curves")


class News(NamedTuple):
    step: int
    seconds: float
    checkpoint: bytes | None = None
    result: Result | None = None
    restarted: bool = False  # its checkpoint could not be trusted


def device_named(name: str | None) -> torch.device:
    """By default a GPU, if there is one."""
    if not name:
        return torch.accelerator.current_accelerator(check_available=True) or randomness.CPU
    try:
        torch.empty(0, device=name)
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"cannot train on {name}: {str(error).splitlines()[0]}") from error
    return randomness.CPU if name.startswith("cpu") else torch.device(name)


class Trainer:
    """It seeds the global random streams, as for dropout, so a process trains one at a time."""

    def __init__(self, run: Run, job: Job, device: torch.device) -> None:
        self.run, self.job, self.device = run, job, device
        self.task, splits = job.open()
        placed = {split: self._placed(split) for split in splits.values()}
        self.splits = {name: placed[split] for name, split in splits.items()}
        self.objective = Objective(self.task, job.convention, device)
        # Their checks would raise in a run that diverges, where a NaN ends that run alone.
        torch.distributions.Distribution.set_default_validate_args(False)
        randomness.seed(run.seed, device=device)
        self.model = new_model(self.task).to(device).train()
        self.penalties = []
        if isinstance(self.model, Classifier):
            self.model.to(memory_format=torch.channels_last)
            self.penalties = self.model.penalties()
        parts = [self.model.get_submodule(name) for name in self.objective.losses]
        self.weights = [list(part.parameters()) for part in parts]
        self.optimizers = [methods.build(run.method, part, run.setup) for part in parts]
        self._set_mode("train")
        self.validates = methods.validates(run.method, run.setup)
        self.schedule = methods.schedule_of(run.method, run.setup)
        self.checks = _milestones(run.setup.steps, run.setup.tests)
        self.points = _milestones(run.setup.steps, LOG_POINTS) | self.checks
        self.step_count, self.seconds, self.diverged = 0, 0.0, False
        self.batches = self._training_batches(0)
        self.losses: list[Tensor] = []  # since the last point of the curves
        self.curves: dict[str, Curve] = {}
        self.chance: float | None = None
        self.restarted = False

    @classmethod
    def resumed(
        cls, run: Run, job: Job, device: torch.device, saved: bytes | None, any_code: bool = False
    ) -> Self:
        """At the checkpoint if the run goes on from there as it did before, else at its start."""
        if saved:
            state, recorded = checkpoint.unpack(saved)
            if any_code or (recorded and recorded.code == run.method.code):
                (trainer := cls(run, job, device))._restore(state)
                if not recorded or trainer._witness().repeats(recorded, run.setup.precision):
                    return trainer
                del trainer
        trainer = cls(run, job, device)
        trainer.restarted = bool(saved)
        return trainer

    @property
    def finished(self) -> bool:
        return self.diverged or self.step_count == self.run.setup.steps

    def train(self, checkpoint_seconds: float = math.inf) -> Iterator[News]:
        """Trains to the end, with news every second. Divergence ends the run."""
        saved_at = told_at = self.seconds
        if self.restarted:
            yield News(0, 0.0, restarted=True)
        while not self.finished:
            if self.step_count and self.seconds - saved_at >= checkpoint_seconds:
                file, next_step = checkpoint.pack(self._state()), self._witness()
                saved_at = self.seconds
                if not self.finished:
                    yield News(self.step_count, self.seconds, checkpoint.seal(file, next_step))
            else:
                self._advance()
            if self.seconds - told_at >= NEWS_SECONDS:
                told_at = self.seconds
                yield News(self.step_count, self.seconds)

    def step(self, batch: Any) -> Tensor:
        losses = self.objective.losses.values()
        for loss_of, optimizer, weights in zip(losses, self.optimizers, self.weights, strict=True):
            if self.schedule:
                factor = self.schedule(self.step_count)
                for group in optimizer.param_groups:
                    group["lr"] = factor * group.setdefault("initial_lr", group["lr"])
            optimizer.zero_grad()
            with self._autocast():
                loss = loss_of(self.model, batch)
            loss.backward()
            for weight, l2 in self.penalties:
                assert weight.grad is not None
                weight.grad.add_(weight.detach(), alpha=l2)
            if self.task.clip:
                nn.utils.clip_grad_norm_(weights, self.task.clip, foreach=True)
            optimizer.step()
        self.step_count += 1
        return loss.detach()

    def _advance(self) -> Tensor | float:
        start, loss = time.perf_counter(), math.nan
        try:
            self.losses.append(loss := self.step(next(self.batches)))  # type: ignore[assignment]
            if self.step_count in self.points:
                self._record(time.perf_counter() - start)
        except NonFiniteGradientError, OverflowError:  # the latter as from a perplexity
            self.diverged = True
        except (RuntimeError, ValueError) as error:  # some losses refuse NaN
            self.diverged = not all(w.isfinite().all() for w in self.model.parameters())
            if not self.diverged:
                error.add_note(f"in {self.run.name}, after step {self.step_count}")
                raise
        self.seconds += time.perf_counter() - start
        return loss

    def _record(self, seconds: float) -> None:
        # Read only here, so that a GPU is not kept waiting at every step.
        values = {"loss": torch.stack(self.losses).mean().item(), "seconds": self.seconds + seconds}
        values["lr"] = methods.rate_of(self.optimizers[0])
        self.losses.clear()
        if self.step_count in self.checks:
            held_out = {name: split for name, split in self.splits.items() if name != "train"}
            with self.evaluating():
                scores = {split: self._score(self.model, split) for split in {*held_out.values()}}
                setup = self.run.setup
                for optimizer in self.optimizers if self.validates else []:
                    found = scores[self.splits["validation"]][setup.metric]
                    adlr.validate(optimizer, self.model, -setup.sign * found)
            self.chance = scores[self.splits[self.run.setup.judged]].get(CHANCE)
            for name, split in held_out.items():
                values |= {f"{name}_{k}": v for k, v in scores[split].items() if k != CHANCE}
        # adlr skips gradients that are not finite, so a run that blew up may keep a finite loss.
        skipped = max(map(methods.skipped, self.optimizers))
        stuck = skipped > max(STUCK[0], STUCK[1] * self.step_count)
        odd = {name for name, value in values.items() if not math.isfinite(value)}
        decisive = {f"{split}_{self.run.setup.metric}" for split in self.splits if self.finished}
        self.diverged = stuck or bool(odd & {"loss", "test_loss", "validation_loss", *decisive})
        for name in [] if self.diverged else [name for name in values if name not in odd]:
            curve = self.curves.setdefault(name, Curve(steps=[], values=[]))
            curve["steps"].append(self.step_count)
            curve["values"].append(values[name])

    def _score(self, model: nn.Module, split: Split) -> dict[str, float]:
        def batches() -> Iterator[Any]:
            return self._on_device(split, split.in_order(self.run.setup.batch_size))

        with randomness.apart(0, device=self.device), self._autocast():  # the same noise for all
            return self.objective.score(model.eval(), Batches(batches))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts in any averaged weights that the optimizer has, and batch norm's statistics."""
        averages = self.run.method.options.get("average", self.validates)
        with ExitStack() as stack:
            stack.callback(self.model.train)
            stack.callback(self._set_mode, "train")
            self._set_mode("eval")
            for optimizer in self.optimizers if averages else []:
                stack.enter_context(adlr.averaged(optimizer))
            first, passing = self.optimizers[0], _Pass(self.model, self.objective)
            if averages or hasattr(getattr(first, "inner", first), "eval"):
                batches = ({"batch": b} for b in islice(self._training_batches(0), NORM_BATCHES))
                with randomness.apart(0, device=self.device), self._autocast():
                    stack.enter_context(ready_to_evaluate(passing, batches))
            yield

    @contextmanager
    def finished_model(self) -> Iterator[nn.Module]:
        """The model to save: as at its best validation check if adlr kept that, else as scored."""
        with self.evaluating():
            for optimizer in self.optimizers if self.validates else []:
                end_on_best(optimizer, self.model)
            yield self.model

    def result(self) -> Result:
        setup, untrained = self.run.setup, self.chance
        if untrained is None or setup.metric != "accuracy":
            with randomness.apart(self.run.seed, device=self.device):
                model = new_model(self.task).to(self.device)
            untrained = self._score(model, self.splits[setup.judged]).get(setup.metric, math.nan)
        versions = {"adlr": adlr.__version__, "torch": str(torch.__version__)}
        result: Any = {
            "format": FORMAT,
            "settings": self.run.as_json(),
            "seed": self.run.seed,
            "versions": versions | {"python": platform.python_version()},
            "device": self.device.type,
            "seconds": round(self.seconds, 3),
            "steps_done": self.step_count,
            "diverged": self.diverged,
            "untrained": untrained if math.isfinite(untrained) else None,
            "curves": self.curves,
        }
        names = ("test_accuracy", "test_loss", "validation_accuracy", "validation_loss")
        return cast(Result, result | {name: score(result, setup, name) for name in names})

    def _state(self) -> dict[str, Any]:
        first, *others = [optimizer.state_dict() for optimizer in self.optimizers]
        state = {"model": self.model.state_dict(), "optimizer": first, "other_optimizers": others}
        state |= {"format": FORMAT, "losses": self.losses, "random": randomness.state(self.device)}
        return state | {name: getattr(self, name) for name in SAVED}

    def _restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        states = [state["optimizer"], *state.get("other_optimizers", [])]
        for optimizer, saved in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(saved)
        vars(self).update({name: state[name] for name in SAVED})
        self.losses = [loss.to(self.device) for loss in state["losses"]]
        self.batches = self._training_batches(self.step_count)
        randomness.restore(state["random"], self.device)

    def _witness(self) -> checkpoint.NextStep:
        """Takes a step."""
        loss, task = float(self._advance()), self.task
        numbers = checkpoint.integers_in(self.model, task.loss, task.batch_loss)
        return checkpoint.NextStep(self.run.method.code, self.device.type, loss, numbers)

    def _training_batches(self, start: int) -> Iterator[Any]:
        split, size = self.splits["train"], self.run.setup.batch_size
        return self._on_device(split, split.for_training(size, self.run.seed, start))

    def _placed(self, split: Split) -> Split:
        return replace(split, data=self._moved(split.data)) if isinstance(split, Columns) else split

    def _on_device(self, split: Split, batches: Iterator[Any]) -> Iterator[Any]:
        there = isinstance(split, Columns) or self.device == randomness.CPU
        return batches if there else map(self._moved, batches)

    def _moved(self, batch: Any) -> Any:
        return each(lambda part: part.to(self.device), batch)

    def _autocast(self) -> Any:
        bfloat16 = self.run.setup.precision == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16) if bfloat16 else nullcontext()

    def _set_mode(self, mode: str) -> None:
        for optimizer in self.optimizers:
            methods.set_mode(optimizer, mode)


class _Pass(nn.Module):
    """The model as batch norm's update calls it, by way of the task's losses."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Any) -> None:
        for loss in self.objective.losses.values():
            loss(self.model, batch)


def _milestones(steps: int, count: int) -> set[int]:
    return {-(-steps * index // count) for index in range(1, count + 1)}
