"""Transformers' `Trainer` logs its scheduler's `lr`, a mere multiplier. This logs the rate."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from adlr.control import diagnostics


def log_applied_rate(trainer: Trainer) -> None:
    """Makes `learning_rate` the applied rate, and adds the rest of `adlr.diagnostics`."""
    # First in line, since TensorBoard and its like would otherwise have logged already.
    trainer.callback_handler.callbacks.insert(0, _AppliedRate())


class _AppliedRate(TrainerCallback):
    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "learning_rate" in kwargs["logs"]:
            values = diagnostics(kwargs["optimizer"])
            ours = {"learning_rate": values.pop("lr")} | {f"adlr_{k}": v for k, v in values.items()}
            kwargs["logs"].update(ours)
            state.log_history[-1].update(ours)
