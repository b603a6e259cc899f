"""Whether a checkpoint holds all that a user's task changes as it trains."""

import pickle
import weakref
from dataclasses import replace
from io import BytesIO

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from adlr.lab.settings import Method, Run, Setup
from adlr.lab.task import Task, fingerprint
from adlr.lab.train import Trainer

STEPS = 2  # before the checkpoint, and again after it
GENTLE = Method("adagrad", lr=1e-4)  # its steps are bounded, and it takes sparse gradients
HOOKS_AND_CHILDREN = vars(nn.Module()).keys() - {"_parameters", "_buffers", "training"}


def is_resumable(setup: Setup, task: Task) -> bool:
    """Compares a short run with one that is rebuilt halfway, down to closures and globals."""
    run = Run(replace(setup, batch_size=2, precision="float32"), GENTLE, seed=0)

    def trained(checkpoint: bytes | None = None) -> Trainer:
        trainer = Trainer(run, task, torch.device("cpu"))
        if checkpoint:
            trainer.restore(checkpoint)
        return _go_on(trainer)

    whole = trained()
    halfway = whole.checkpoint()
    expected = _snapshot(_go_on(whole))
    return expected is not None and expected == _snapshot(trained(halfway))


def _go_on(trainer: Trainer) -> Trainer:
    for _ in range(STEPS):
        trainer.step(next(trainer.feed))
    return trainer


def _snapshot(trainer: Trainer) -> bytes | None:
    try:
        _Describer(file := BytesIO()).dump([trainer.model, trainer.loss, trainer.task.model])
    except pickle.PickleError, RuntimeError, TypeError:
        return None
    return file.getvalue()


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between equal objects: addresses, and the numbers of hooks."""

    def persistent_id(self, thing: object) -> bytes | None:
        """Spells out every string, since Python shares equal ones only at times."""
        return thing.encode(errors="replace") if isinstance(thing, str) else None

    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, Tensor) and thing.layout == torch.strided:
            return str, (fingerprint([thing], []),)
        if isinstance(thing, weakref.ref):
            return str, ()
        if isinstance(thing, nn.Module):
            own = {
                key: value for key, value in vars(thing).items() if key not in HOOKS_AND_CHILDREN
            }
            return list, (), [type_before_parametrizations(thing), own, [*thing.children()]]
        return super().reducer_override(thing)
