"""Callbacks for Lightning: one logs the rate, and one hands the optimizer the validation loss."""

from contextlib import ExitStack
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from adlr import validation
from adlr.checks import require_choice
from adlr.control import diagnostics
from adlr.evaluation import has_batch_norm
from adlr.rule_optimizer import RuleOptimizer

TRAINING_WEIGHTS = "adlr_training_state_dict"


class RateMonitor(Callback):
    """Logs `adlr/lr` and the rest of `adlr.diagnostics` every `log_every_n_steps` steps.

    `LearningRateMonitor` reads `group["lr"]`, which stays flat. Further adlr optimizers log
    under `adlr-2/`, `adlr-3/` and so on.
    """

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not trainer._logger_connector.should_update_logs:  # reading would hold up a GPU
            return
        for number, optimizer in enumerate(_ours(trainer), 1):
            prefix = "adlr" if number == 1 else f"adlr-{number}"
            pl_module.log_dict(
                {f"{prefix}/{k}": float(v) for k, v in diagnostics(optimizer).items()}
            )


class KeepBest(Callback):
    """Calls `adlr.validate` with each validation's `monitor`, and ends `fit` on the best weights.

    Validation scores the averaged weights, so a checkpoint's `state_dict` holds those too.
    """

    def __init__(self, monitor: str = "val_loss", mode: Literal["min", "max"] = "min") -> None:
        require_choice("mode", mode, ("min", "max"))
        self.monitor, self.sign = monitor, 1 if mode == "min" else -1
        self._scoring: ExitStack | None = None
        self._optimizers: list[RuleOptimizer] = []  # only while `fit` trains
        self._ended = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ended = False
        if not _ours(trainer):
            raise TypeError("KeepBest needs an adlr optimizer")
        for optimizer in _ours(trainer) if trainer.enable_validation else []:
            validation.expect_validation(optimizer, average=not has_batch_norm(pl_module))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimizers = _ours(trainer) if trainer.enable_validation else []

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoring = self._scored_weights(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._scoring or ExitStack():
            for optimizer in self._optimizers:
                if self.monitor not in (logged := trainer.callback_metrics):
                    raise ValueError(f"KeepBest monitors {self.monitor!r}, not among {[*logged]}")
                validation.validate(optimizer, pl_module, self.sign * logged[self.monitor])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in _ours(trainer):
            validation.end_on_best(optimizer, pl_module)
        self._optimizers, self._ended = [], True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._ended:  # it resumed a run that was finished
            self.on_train_end(trainer, pl_module)

    def on_exception(self, *_: Any) -> None:
        with self._scoring or ExitStack():
            self._optimizers = []

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Strategies that shard the weights load them by themselves, with no say for a callback.
        if self._optimizers and not trainer.strategy.restore_checkpoint_after_setup:
            checkpoint[TRAINING_WEIGHTS] = _copied(checkpoint["state_dict"])
            with self._scored_weights(pl_module):
                checkpoint["state_dict"] = _copied(checkpoint["state_dict"])

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and TRAINING_WEIGHTS in checkpoint:
            training = {"state_dict": checkpoint[TRAINING_WEIGHTS]}
            trainer.strategy.load_model_state_dict(training, strict=pl_module.strict_loading)

    def _scored_weights(self, model: LightningModule) -> ExitStack:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(validation.scored_weights(optimizer, model))
            return stack.pop_all()


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {k: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for k, v in state.items()}


def _ours(trainer: Trainer) -> list[RuleOptimizer]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, RuleOptimizer)]
