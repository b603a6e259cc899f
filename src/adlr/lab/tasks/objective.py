"""A model's loss on a batch and its scores on a split, in whichever way the model is called."""

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adlr.lab.errors import InputError
from adlr.lab.task import BatchLoss, Task
from adlr.lab.tasks.batches import Batches, inputs_and_targets, tensors

CHANCE = "chance"  # among the scores: the accuracy that naming one class always could reach


class Convention(NamedTuple):
    """How a model is called, and how its outputs are read."""

    has_loss: bool = False  # it takes `labels`, and returns its loss
    names: tuple[str, ...] | None = None  # those of a dictionary's inputs that it takes, if not all
    class_axis: int | None = None  # of the outputs, if the targets are class numbers
    shifts: bool = False  # each output is for the next target, as in a causal model

    def call(self, model: nn.Module, batch: Any) -> tuple[Any, Any, Any]:
        """The model's own loss or None, its outputs, and the targets."""
        inputs, targets = inputs_and_targets(batch)
        named = {"labels": targets} if self.has_loss and targets is not None else {}
        if isinstance(inputs, Mapping):
            taken = inputs if self.names is None else {name: inputs[name] for name in self.names}
            inputs, named = [] if taken else inputs.values(), {**taken, **named}
        if isinstance(returned := model(*inputs, **named), Tensor):
            return None, returned, targets
        parts = returned if isinstance(returned, Mapping) else {}
        loss = parts.get("loss", getattr(returned, "loss", None))
        return loss, parts.get("logits", getattr(returned, "logits", returned)), targets

    def by_class(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A row of scores for each class number."""
        if self.shifts:
            targets = F.pad(targets[:, 1:], (0, 1), value=-100)
        if outputs.ndim > 2:
            outputs = outputs.movedim(self.class_axis or 1, -1).flatten(0, -2)
        return outputs, targets.flatten().long()


@torch.no_grad()
def convention_of(task: Task, model: nn.Module, batch: Any) -> Convention:
    if task.batch_loss:
        return Convention()
    (inputs, targets), taken = (
        inputs_and_targets(batch),
        inspect.signature(model.forward).parameters,
    )
    takes_any = any(part.kind is part.VAR_KEYWORD for part in taken.values())
    names = None if takes_any or isinstance(inputs, list) else (*filter(taken.get, inputs),)
    offered = task.loss is None and (targets is None or takes_any or "labels" in taken)
    try:
        loss, outputs, _ = Convention(offered, names).call(model, batch)
    except TypeError:  # its keywords are for other things
        loss, outputs, _ = Convention(False, names).call(model, batch)
    plain = Convention(offered and loss is not None, names)
    if targets is None and not plain.has_loss:
        raise InputError('a batch is (inputs, targets) or has "labels": else give a batch_loss')
    readings = list(_readings(plain, outputs, targets))
    if plain.has_loss or task.loss:  # of several readings, the right one gives the same loss
        loss = task.loss(outputs, targets) if task.loss else loss
        if len(readings) > 1:
            readings.sort(key=lambda r: abs(F.cross_entropy(*r.by_class(outputs, targets)) - loss))
    elif len(readings) > 1:
        raise InputError("the classes could be on either of two axes of the outputs: pass loss=")
    elif outputs.shape[1:2] in [(), (1,)] and not readings:
        raise InputError("the default loss needs scores for two or more classes: pass loss=")
    return readings[0] if readings else plain


def _readings(plain: Convention, outputs: Any, targets: Any) -> Iterator[Convention]:
    if isinstance(outputs, Tensor) and isinstance(targets, Tensor):
        integers = targets.dtype in (torch.int64, torch.int32, torch.int16, torch.uint8)
        for axis in sorted({1, outputs.ndim - 1}) if integers and outputs.ndim > 1 else []:
            if outputs.shape[axis] > 1 and outputs.select(axis, 0).shape == targets.shape:
                yield plain._replace(class_axis=axis)
                if plain.has_loss and targets.ndim == axis == 2:
                    yield plain._replace(class_axis=axis, shifts=True)


class Objective:
    def __init__(self, task: Task, convention: Convention, device: torch.device) -> None:
        self.task, self.convention = task, convention
        given = task.batch_loss or (lambda model, batch: self._forward(model, batch)[0])
        self.losses: Mapping[str, BatchLoss] = given if isinstance(given, Mapping) else {"": given}
        for loss in (task.loss, *self.losses.values()):
            if isinstance(loss, nn.Module):
                loss.to(device)

    @torch.no_grad()
    def score(self, model: nn.Module, batches: Batches | list[Any]) -> dict[str, float]:
        """The task's own metrics, and unless the loss is among them, the loss and the accuracy."""
        own = self.task.metrics(model, batches) if self.task.metrics else {}
        scores = {} if "loss" in own else self._loss_and_accuracy(model, batches)
        return scores | {name: float(value) for name, value in own.items()}

    def _loss_and_accuracy(self, model: nn.Module, batches: Any) -> dict[str, float]:
        total, count, hits, labels = 0.0, 0, 0, []
        for batch in batches:
            size = len(columns[-1]) if (columns := tensors(batch)) else 1
            if self.convention.class_axis is None:
                loss: Any = sum(loss_of(model, batch) for loss_of in self.losses.values())
            else:
                loss, *pair = self._forward(model, batch)
                scores, targets = self.convention.by_class(*pair)
                labels.append(targets[(targets >= 0) & (targets < scores.shape[1])])  # no padding
                size, hits = len(labels[-1]), hits + int((scores.argmax(1) == targets).sum())
            total, count = total + (size and float(loss) * size), count + size
        if not (labels and count):
            return {"loss": total / count if count else math.nan}
        commonest = int(torch.cat(labels).bincount().max()) / count
        luck = min(2 * math.sqrt(commonest * (1 - commonest) / count), (1 - commonest) / 2)
        return {"loss": total / count, "accuracy": hits / count, CHANCE: commonest + luck}

    def _forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any, Any]:
        loss, outputs, targets = self.convention.call(model, batch)
        if self.convention.has_loss:
            return loss, outputs, targets
        if isinstance(outputs, Tensor) and outputs.dtype == torch.bfloat16:
            outputs = outputs.float()
        if self.task.loss or self.convention.class_axis is None:
            return (self.task.loss or F.cross_entropy)(outputs, targets), outputs, targets
        return F.cross_entropy(*self.convention.by_class(outputs, targets)), outputs, targets
