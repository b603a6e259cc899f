"""A model's loss on a batch and its scores on a split, in whichever way the model is called."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adlr.lab.errors import InputError
from adlr.lab.task import BatchLoss, Task
from adlr.lab.tasks.batches import inputs_and_targets, tensors

CHANCE = "chance"  # among the scores: the accuracy that naming one class always could reach


class Convention(NamedTuple):
    has_loss: bool = False  # the model takes `labels`, and returns `.loss`
    names_inputs: bool = True  # or else a dictionary's only input is passed without its name


@torch.no_grad()
def convention_of(task: Task, model: nn.Module, batch: Any) -> Convention:
    if task.batch_loss:
        return Convention()
    inputs, targets = inputs_and_targets(batch)
    accepted = inspect.signature(model.forward).parameters
    named = not isinstance(inputs, Mapping) or len(inputs) > 1 or accepted.keys() >= inputs.keys()
    offered = task.loss is None and (targets is None or accepted.keys() & {"labels", "kwargs"})
    try:
        outputs = _call(model, inputs, targets if offered else None, named)
    except TypeError:  # its keywords are for other things
        offered, outputs = False, _call(model, inputs, None, named)
    if offered and getattr(outputs, "loss", None) is not None:
        return Convention(True, named)
    if targets is None:
        raise InputError('a batch is (inputs, targets) or has "labels": else give a batch_loss')
    if task.loss is None and getattr(outputs, "logits", outputs).shape[1:2] in [(), (1,)]:
        raise InputError(
            "the default loss needs a score for each of two or more classes: pass loss="
        )
    return Convention(False, named)


class Objective:
    def __init__(self, task: Task, convention: Convention, device: torch.device) -> None:
        self.task, self.convention = task, convention
        given = task.batch_loss or (lambda model, batch: self._forward(model, batch)[0])
        self.losses: Mapping[str, BatchLoss] = given if isinstance(given, Mapping) else {"": given}
        for loss in (task.loss, *self.losses.values()):
            if isinstance(loss, nn.Module):
                loss.to(device)

    @torch.no_grad()
    def score(self, model: nn.Module, batches: Callable[[], Iterable[Any]]) -> dict[str, float]:
        """The task's own metrics, and unless the loss is among them, the loss and the accuracy."""
        own = self.task.metrics(model, batches()) if self.task.metrics else {}
        scores = {} if "loss" in own else self._loss_and_accuracy(model, batches())
        return scores | {name: float(value) for name, value in own.items()}

    def _loss_and_accuracy(self, model: nn.Module, batches: Iterable[Any]) -> dict[str, float]:
        total: Any = 0.0
        loss: Any
        outputs: Any = None
        targets: Any = None
        rows, hits, labels = 0, [], []
        for batch in batches:
            if self.task.batch_loss:
                loss = sum(f(model, batch) for f in self.losses.values())
            else:
                loss, outputs, targets = self._forward(model, batch)
            size = len(columns[-1]) if (columns := tensors(batch)) else 1
            total, rows = total + loss * size, rows + size
            if pair := _by_class(outputs, targets):
                if self.convention.has_loss and targets.ndim == 2:
                    pair = _aligned(loss, outputs, targets)
                counted = (pair[1] >= 0) & (pair[1] < pair[0].shape[1])  # others are padding
                hits.append((pair[0].argmax(1) == pair[1]).sum())
                labels.append(pair[1][counted])
        scores = {"loss": float(total) / rows}
        if hits and (count := len(everyone := torch.cat(labels))):
            commonest = int(everyone.bincount().max()) / count
            scores["accuracy"] = int(torch.stack(hits).sum()) / count
            scores[CHANCE] = commonest + 2 * math.sqrt(commonest * (1 - commonest) / count)
        return scores

    def _forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any, Any]:
        (inputs, targets), (has_loss, named) = inputs_and_targets(batch), self.convention
        returned = _call(model, inputs, targets if has_loss else None, named)
        outputs = getattr(returned, "logits", returned)
        if has_loss:
            return returned.loss, outputs, targets
        if isinstance(outputs, Tensor) and outputs.dtype == torch.bfloat16:
            outputs = outputs.float()
        if self.task.loss:
            return self.task.loss(outputs, targets), outputs, targets
        return F.cross_entropy(*_by_class(outputs, targets) or (outputs, targets)), outputs, targets


def _call(model: nn.Module, inputs: Any, labels: Any, named: bool) -> Any:
    keywords = {} if labels is None else {"labels": labels}
    if not isinstance(inputs, Mapping):
        return model(*inputs, **keywords)
    return model(**inputs, **keywords) if named else model(*inputs.values(), **keywords)


def _by_class(outputs: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
    """Scores with the classes on their second axis, and class numbers, if that is what they are."""
    if not (isinstance(outputs, Tensor) and getattr(targets, "dtype", None) == torch.int64):
        return None
    if outputs.shape[:1] + outputs.shape[2:] == targets.shape and outputs.ndim > 1:
        return (outputs, targets) if outputs.shape[1] > 1 else None
    if outputs.shape[:-1] == targets.shape and outputs.shape[-1] > 1:
        return outputs.flatten(0, -2), targets.flatten()
    return None


def _aligned(loss: Tensor, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A causal model shifts its labels itself, which shows in the loss that it reports."""
    scores, shifted = logits.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100)
    options = [(scores, candidate.flatten()) for candidate in (labels, shifted)]
    return min(options, key=lambda pair: float((F.cross_entropy(*pair) - loss).abs()))
