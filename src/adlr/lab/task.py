"""What is trained: a model, its data and its loss."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn

type BatchLoss = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Task:
    """What the function behind `--task` returns.

    Args:
        model: builds a new model. It is called under each run's seed, and again on every resume.
        train, test: tensors with an example in each row, a dataset, or a `DataLoader`.
        loss: the mean loss of a batch, from the outputs and the targets. By default it is the
            model's own `.loss`, or else cross-entropy.
        validation: by default `--validation` cuts it from `train`.
        batch_loss: in place of `loss`, a function of the model and the batch. A dictionary of
            them, by names of submodules, trains each in turn with an optimizer of its own.
        collate: makes a batch of a list of a dataset's rows.
        metrics: gives scores by name, from the model and the batches of one split.
        maximize, minimize: the score that decides. By default it is the accuracy, or else the loss.
        clip: the largest norm of the gradient.
    """

    model: Callable[[], nn.Module]
    train: Any
    test: Any
    loss: Callable[[Any, Any], Tensor] | None = None
    validation: Any = None
    _: KW_ONLY
    batch_loss: BatchLoss | Mapping[str, BatchLoss] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    metrics: Callable[[Any, Iterable[Any]], Mapping[str, Any]] | None = None
    maximize: str | None = None
    minimize: str | None = None
    clip: float | None = None
