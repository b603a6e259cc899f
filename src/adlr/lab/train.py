"""One run, which can stop at any step and go on elsewhere with the same numbers."""

import math
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from io import BytesIO
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import adlr
from adlr.lab import methods, randomness
from adlr.lab.feed import Feed
from adlr.lab.models.classifier import Classifier
from adlr.lab.settings import Run
from adlr.lab.store import CURVES, FORMAT, Curve, Result, require_format
from adlr.lab.task import Split, Task
from adlr.notices import NonFiniteGradientError

LOG_POINTS = 100
STUCK = (10, 0.05)  # skipped steps, and their part of all so far, that mark divergence
WARM_UP = 0.05  # of the steps, under `anneal`


class Progress(NamedTuple):
    step: int
    loss: float
    accuracy: float | None
    lr: float


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class Trainer:
    """It seeds the global random streams, as for dropout, so a process trains one at a time."""

    def __init__(self, run: Run, task: Task, device: torch.device) -> None:
        self.run, self.task, self.device = run, task.fresh(), device
        loss = self.task.loss
        self.loss = loss.to(device) if isinstance(loss, nn.Module) else loss
        # Their checks would raise in a run that diverges, where a NaN ends that run alone.
        torch.distributions.Distribution.set_default_validate_args(False)
        randomness.seed(run.seed)
        self.model = self.task.new_model().to(device)
        self.penalties = []
        if isinstance(self.model, Classifier):
            self.model.to(memory_format=torch.channels_last)
            self.penalties = self.model.penalties()
        self.optimizer = methods.build(run.method, self.model, run.setup.steps)
        self._set_mode("train")
        self.splits = {k: Split(x.to(device), y.to(device)) for k, (x, y) in task.splits().items()}
        self.feed = Feed(self.splits["train"], run.setup.batch_size, run.seed, run.setup.augment)
        self.step_count, self.seconds, self.diverged = 0, 0.0, False
        self.losses: list[Tensor] = []  # since the last point of the curves
        self.curves = {name: Curve(steps=[], values=[]) for name in CURVES}

    @property
    def finished(self) -> bool:
        return self.diverged or self.step_count == self.run.setup.steps

    def advance(self, seconds: float, show: Callable[[Progress], None] | None = None) -> None:
        """Trains for this long, and one step at least. Divergence ends the run."""
        start, setup = time.perf_counter(), self.run.setup
        tests = _milestones(setup.steps, setup.tests)
        points = _milestones(setup.steps, LOG_POINTS) | tests
        while not self.finished:
            try:
                self.losses.append(self.step(next(self.feed)))
                if self.step_count in points:
                    self._record(self.step_count in tests)
            except NonFiniteGradientError:
                self.diverged = True
            except (RuntimeError, ValueError) as error:  # some losses refuse NaN
                self.diverged = not all(w.isfinite().all() for w in self.model.parameters())
                if not self.diverged:
                    error.add_note(f"in {self.run.name}, after step {self.step_count}")
                    raise
            if show and self.step_count in points and not self.diverged:
                show(self._progress())
            if time.perf_counter() - start >= seconds:
                break
        self.seconds += time.perf_counter() - start

    def step(self, batch: Split) -> Tensor:
        if self.run.setup.anneal and not methods.anneals_itself(self.run.method):
            factor = annealing_factor(self.step_count, self.run.setup.steps)
            for group in self.optimizer.param_groups:
                group["lr"] = factor * group.setdefault("initial_lr", group["lr"])
        self.optimizer.zero_grad()
        loss: Tensor = self.loss(self._outputs(batch.inputs), batch.targets)
        loss.backward()
        for weight, l2 in self.penalties:
            assert weight.grad is not None
            weight.grad.add_(weight.detach(), alpha=l2)
        self.optimizer.step()
        self.step_count += 1
        return loss.detach()

    def _outputs(self, inputs: Tensor) -> Tensor:
        bfloat16 = self.run.setup.precision == "bfloat16"
        with torch.autocast(self.device.type, torch.bfloat16) if bfloat16 else nullcontext():
            outputs: Tensor = self.model(inputs)
        return outputs.float() if bfloat16 else outputs

    @torch.no_grad()
    def score(self, split: Split) -> dict[str, float]:
        """The mean loss, and the accuracy of a classifier."""
        size, losses, hits = self.run.setup.batch_size, [], []
        with self.evaluating():
            for inputs, targets in zip(*(part.split(size) for part in split), strict=True):
                outputs = self._outputs(inputs.clone())  # a model may change its input
                losses.append(self.loss(outputs, targets) * len(targets))
                if self.run.setup.metric == "accuracy":
                    counted = (targets >= 0) & (targets < outputs.shape[1])  # others are padding
                    hits.append(torch.stack([(outputs.argmax(1) == targets).sum(), counted.sum()]))
        scores = {"loss": torch.stack(losses).sum().item() / len(split.targets)}
        if hits:
            right, total = torch.stack(hits).sum(0).tolist()
            scores["accuracy"] = right / max(1, total)
        return scores

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._set_mode("eval")
        with (
            adlr.averaged(self.optimizer)
            if self.run.method.options.get("average")
            else nullcontext()
        ):
            yield
        self._set_mode("train")

    def _set_mode(self, mode: str) -> None:
        self.model.train(mode == "train")
        methods.set_mode(self.optimizer, mode)

    def _record(self, test: bool) -> None:
        # Read only here, so that a GPU is not kept waiting at every step.
        values = {"loss": torch.stack(self.losses).mean().item()}
        values["lr"] = methods.rate_of(self.optimizer)
        self.losses.clear()
        due = {"test": test, "validation": self.finished and "validation" in self.splits}
        for split in filter(due.get, due):
            values |= {f"{split}_{k}": v for k, v in self.score(self.splits[split]).items()}
        # adlr skips gradients that are not finite, so a run that blew up may keep a finite loss.
        stuck = methods.skipped(self.optimizer) > max(STUCK[0], STUCK[1] * self.step_count)
        self.diverged = stuck or not all(map(math.isfinite, values.values()))
        if not self.diverged:
            for name, value in values.items():
                self.curves[name]["steps"].append(self.step_count)
                self.curves[name]["values"].append(value)

    def _last(self, name: str) -> float | None:
        values = self.curves[name]["values"]
        return values[-1] if values and not self.diverged else None

    def _progress(self) -> Progress:
        loss, lr = (self.curves[name]["values"][-1] for name in ("loss", "lr"))
        return Progress(self.step_count, loss, self._last("test_accuracy"), lr)

    def result(self) -> Result:
        return Result(
            format=FORMAT,
            settings=self.run.as_json(),
            seed=self.run.seed,
            versions={
                "adlr": adlr.__version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            device=self.device.type,
            seconds=round(self.seconds, 3),
            steps_done=self.step_count,
            diverged=self.diverged,
            test_accuracy=self._last("test_accuracy"),
            test_loss=self._last("test_loss"),
            validation_accuracy=self._last("validation_accuracy"),
            validation_loss=self._last("validation_loss"),
            curves=self.curves,
        )

    def checkpoint(self) -> bytes:
        state = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "feed")}
        state |= {name: getattr(self, name) for name in ("step_count", "seconds", "curves")}
        state |= {"format": FORMAT, "losses": self.losses, "random": randomness.state(self.device)}
        torch.save(state, file := BytesIO())
        return file.getvalue()

    def restore(self, checkpoint: bytes) -> None:
        state = open_checkpoint(self.run, checkpoint)
        for name in ("model", "optimizer", "feed"):
            getattr(self, name).load_state_dict(state[name])
        for name in ("step_count", "seconds", "curves"):
            setattr(self, name, state[name])
        self.losses = [loss.to(self.device) for loss in state["losses"]]
        randomness.restore(state["random"], self.device)


def open_checkpoint(run: Run, checkpoint: bytes) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(BytesIO(checkpoint), map_location="cpu", weights_only=True)
    require_format(f"the checkpoint of {run.name}", state["format"])
    return state


def _milestones(steps: int, count: int) -> set[int]:
    return {-(-steps * index // count) for index in range(1, count + 1)}


def annealing_factor(done: int, steps: int) -> float:
    """A rival's multiplier after so many steps: a linear warm-up, then a line to 0."""
    warm = max(1, round(WARM_UP * steps))
    return min((done + 1) / warm, (steps - done) / max(1, steps - warm))
