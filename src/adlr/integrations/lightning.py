"""Lightning's `LearningRateMonitor` reads `group["lr"]`, which stays flat. This logs the rate."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from adlr.control import diagnostics
from adlr.rule_optimizer import RuleOptimizer


class RateMonitor(Callback):
    """Logs `adlr/lr` and the rest of `adlr.diagnostics` every `log_every_n_steps` steps.

    Further adlr optimizers log under `adlr-2/`, `adlr-3/` and so on.
    """

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not trainer._logger_connector.should_update_logs:  # reading would hold up a GPU
            return
        ours = [
            optimizer for optimizer in trainer.optimizers if isinstance(optimizer, RuleOptimizer)
        ]
        for number, optimizer in enumerate(ours, 1):
            prefix = "adlr" if number == 1 else f"adlr-{number}"
            pl_module.log_dict(
                {f"{prefix}/{k}": float(v) for k, v in diagnostics(optimizer).items()}
            )
