"""Transformers' `Trainer` logs its scheduler's `lr`, a mere multiplier. This logs the rate."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from adlr.control import diagnostics, unwrap
from adlr.notices import say_lr_is_no_rate, say_no_end
from adlr.options import DEFAULT_LR
from adlr.rule_optimizer import RuleOptimizer


def log_applied_rate(trainer: Trainer) -> None:
    """Makes `learning_rate` the applied rate, and adds the rest of `adlr.diagnostics`.

    It also makes `args.learning_rate` the optimizer's `lr`, against which a scheduler's `min_lr` is
    meant. Call it before training.
    """
    _take_learning_rate(trainer)
    # First in line, since TensorBoard and its like would otherwise have logged already.
    trainer.callback_handler.callbacks.insert(0, _AppliedRate())


def _take_learning_rate(trainer: Trainer) -> None:
    lr, optimizer = trainer.args.learning_rate, trainer.optimizer
    if trainer.optimizer_cls_and_kwargs:
        kind, settings = trainer.optimizer_cls_and_kwargs
        if settings.get("rule", "drift") == "drift":
            trainer.optimizer_cls_and_kwargs = kind, {"lr": lr, **settings}
    elif isinstance(optimizer, RuleOptimizer) and not trainer.lr_scheduler:
        if optimizer._keeper.rule.starts_at_lr:
            return
        factor, optimizer.defaults["lr"] = lr / optimizer.defaults["lr"], lr
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * factor
        say_lr_is_no_rate(optimizer.param_groups, DEFAULT_LR, optimizer._said)


class _AppliedRate(TrainerCallback):
    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if args.lr_scheduler_type in ("constant", "constant_with_warmup"):
            optimizer, shared = unwrap(kwargs["optimizer"])
            say_no_end(shared, optimizer._keeper.rule, optimizer._said)

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "learning_rate" in kwargs["logs"]:
            values = diagnostics(kwargs["optimizer"])
            ours = {"learning_rate": values.pop("lr")} | {f"adlr_{k}": v for k, v in values.items()}
            kwargs["logs"].update(ours)
            state.log_history[-1].update(ours)
