"""For Transformers' `Trainer`: logs the rate, and hands the optimizer the validation loss."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from adlr import validation
from adlr.control import diagnostics, unwrap
from adlr.evaluation import has_batch_norm
from adlr.notices import say_lr_is_no_rate, say_no_end
from adlr.options import DEFAULT_LR
from adlr.rule_optimizer import RuleOptimizer


def log_applied_rate(trainer: Trainer) -> None:
    """Logs the applied rate as `learning_rate`, not a multiplier, and adds `adlr.diagnostics`.

    It also makes `args.learning_rate` the optimizer's `lr`, against which a scheduler's `min_lr` is
    meant, and shows the optimizer the frozen weights, which the trainer leaves out. Call it before
    training.
    """
    _take_learning_rate(trainer)
    # First in line, since TensorBoard and its like would otherwise have logged already.
    trainer.callback_handler.callbacks.insert(0, _AppliedRate())


def keep_best(trainer: Trainer) -> None:
    """Calls `adlr.validate` at each evaluation during training, and ends on the best weights.

    It goes by `args.metric_for_best_model`, or else by the loss. Call it before training.
    """
    if trainer.args.eval_strategy == "no":
        raise ValueError('keep_best needs evaluations: set eval_strategy to "steps" or "epoch"')
    # Now, since a checkpoint is loaded before any callback is called.
    model: Any = trainer.model
    average = not has_batch_norm(model)
    if trainer.optimizer:
        validation.expect_validation(trainer.optimizer, average)
    elif trainer.optimizer_cls_and_kwargs:
        kind, settings = trainer.optimizer_cls_and_kwargs
        trainer.optimizer_cls_and_kwargs = kind, {"keep_best": True, "average": average, **settings}
    else:
        raise TypeError("keep_best needs an adlr optimizer")
    evaluate, metric = trainer._evaluate, trainer.args.metric_for_best_model or "loss"
    key, sign = f"eval_{metric.removeprefix('eval_')}", -1 if trainer.args.greater_is_better else 1

    def evaluate_and_validate(*args: Any, **kwargs: Any) -> dict[str, float]:
        model: Any = trainer.model  # `model_init` builds another
        with validation.scored_weights(trainer.optimizer, model):
            if key not in (metrics := evaluate(*args, **kwargs)):
                raise ValueError(f"set metric_for_best_model to one of {[*metrics]}, not {key!r}")
            validation.validate(trainer.optimizer, model, sign * metrics[key])
        return metrics

    vars(trainer)["_evaluate"] = evaluate_and_validate  # no callback comes just before it
    trainer.add_callback(_EndOnBest())


def _take_learning_rate(trainer: Trainer) -> None:
    lr, optimizer = trainer.args.learning_rate, trainer.optimizer
    if lr == type(trainer.args).learning_rate and not trainer.args.lr_scheduler_kwargs:
        return  # the user gave no rate, and nothing is meant against it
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


class _EndOnBest(TrainerCallback):
    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if not state.global_step:  # a second `train` has the same optimizer, but maybe other data
            validation.forget_best(kwargs["optimizer"])

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        validation.end_on_best(kwargs["optimizer"], kwargs["model"])


class _AppliedRate(TrainerCallback):
    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        optimizer, shared = unwrap(kwargs["optimizer"])
        optimizer._keeper.note_frozen(kwargs["model"].parameters(), optimizer.param_groups)
        if args.lr_scheduler_type in ("constant", "constant_with_warmup"):
            say_no_end(shared, optimizer._keeper.rule, optimizer._said)

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "learning_rate" in kwargs["logs"]:
            values = diagnostics(kwargs["optimizer"])
            ours = {"learning_rate": values.pop("lr")} | {f"adlr_{k}": v for k, v in values.items()}
            kwargs["logs"].update(ours)
            state.log_history[-1].update(ours)
