"""The three optimizers."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, Unpack

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from adlr.base import RuleOptimizer, SharedOptions
from adlr.checks import require_choice
from adlr.directions import Direction
from adlr.directions.adamw import AdamW
from adlr.directions.muon import Muon, is_orthogonalised
from adlr.directions.sgd import Sgd
from adlr.directions.velocity import Velocity
from adlr.matrices import hidden_matrices
from adlr.rules import Rule
from adlr.rules.caffe import Caffe
from adlr.rules.drift import Drift
from adlr.rules.paper import Paper

RULES: dict[str, tuple[Callable[..., Rule], Callable[[], Direction]]] = {
    "drift": (Drift, Sgd),
    "paper": (Paper, Sgd),
    "caffe": (Caffe, Velocity),
}
BETAS = (0.85, 0.99)
EPS = 1e-12  # far below AdamW's 1e-8, so that scaling the loss down changes nothing


class AdLR(RuleOptimizer):
    """SGD with momentum, at a rate that one of three rules moves.

    Args:
        params: a module, parameters or groups.
        lr: under `drift` only ratios of `lr` matter, between groups and over time. Under the
            other rules the largest `lr` is also the starting rate.
        momentum: as in `torch.optim.SGD`.
        weight_decay: L2, added to the gradient.
        rule: `"drift"`, `"paper"` (as printed; it usually diverges) or `"caffe"` (the authors'
            released solver).
        gamma1, gamma2, gamma3: for `paper` alone; 1e-2, 1e-3 and 1e-2 if not given.
        product: for `paper` alone: `"cosine"`, the default, or `"raw"`.
        pretrained, **options: as for `AdLRAdamW`.

    Example:
        >>> optimizer = adlr.AdLR(model.parameters(), lr=1e-5, rule="caffe")
        >>> adlr.current_lr(optimizer)
        1e-05
    """

    name = "AdLR"

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        rule: str = "drift",
        *,
        gamma1: float | None = None,
        gamma2: float | None = None,
        gamma3: float | None = None,
        product: Literal["cosine", "raw"] | None = None,
        pretrained: bool | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        require_choice("rule", rule, RULES)
        settings = {"gamma1": gamma1, "gamma2": gamma2, "gamma3": gamma3, "product": product}
        settings["pretrained"] = pretrained
        given: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
        for key in given:
            if rule != (owner := "drift" if key == "pretrained" else "paper"):
                raise ValueError(f"the {rule} rule has no {key}: only the {owner} rule has")
        rule_type, direction_type = RULES[rule]
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, rule_type(**given), direction_type(), **options)


class AdLRAdamW(RuleOptimizer):
    """AdamW, at a rate that the `drift` rule finds.

    Say how the run ends: give `total_steps`, or use a scheduler that decays, or set `average`.

    Args:
        params: a module, parameters or groups.
        lr: only ratios of `lr` matter, between groups and over time.
        betas, eps: as in `torch.optim.AdamW`.
        weight_decay: each step multiplies the weights by `1 - applied rate * weight_decay`.
        pretrained: whether the weights are trained already, which calls for a far lower rate.
            By default that is read from each matrix at the first step.
        total_steps: how often `step` will be called. It turns on the annealing.
        min_lr, max_lr: bounds on the rate before any decay.
        average: keep an average of the weights, for `adlr.averaged`. It costs a copy of them.
        shard_group: under FSDP1 or ZeRO, the process group that the parameters are split over.

    Example:
        >>> optimizer = adlr.AdLRAdamW(model.parameters(), total_steps=10_000)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> adlr.current_lr(optimizer) > 0
        True
    """

    name = "AdLRAdamW"

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = BETAS,
        eps: float = EPS,
        weight_decay: float = 0.0,
        *,
        pretrained: bool | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, Drift(pretrained), AdamW(), **options)


class AdLRMuon(RuleOptimizer):
    """Muon for hidden matrices and AdamW for the rest, at a rate that `drift` finds.

    Args:
        params: best a module, whose embeddings, head, norms and biases then get AdamW. Bare
            parameters get Muon if they are matrices or convolutions with at most 20,000 rows.
            A group's `"muon": True` or `False` overrides that.
        lr, weight_decay, pretrained, **options: as for `AdLRAdamW`.
        momentum: Muon's Nesterov momentum.
        betas, eps: for the parameters that get AdamW.

    Example:
        >>> optimizer = adlr.AdLRMuon(model, total_steps=10_000)
        >>> [(group["muon"], len(group["params"])) for group in optimizer.param_groups]
        [(True, 1), (False, 3)]
    """

    name = "AdLRMuon"

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.85,
        weight_decay: float = 0.0,
        *,
        betas: tuple[float, float] = BETAS,
        eps: float = EPS,
        pretrained: bool | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        adamw = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults = {**adamw, "momentum": momentum, "muon": None}
        super().__init__(params, defaults, Drift(pretrained), Muon(), **options)
        training = [(w, g) for w, g in self._members() if w.requires_grad] or self._members()
        if not any(is_orthogonalised(weight, group) for weight, group in training):
            warnings.warn(
                "AdLRMuon found no hidden matrix to train, so it acts as AdLRAdamW: use that, "
                'or mark a group of matrices with "muon": True',
                stacklevel=2,
            )

    def _groups_of(self, model: nn.Module) -> ParamsT:
        hidden, weights = hidden_matrices(model), list(model.parameters())
        kinds = {muon: [w for w in weights if (w in hidden) == muon] for muon in (True, False)}
        return [{"params": kind, "muon": muon} for muon, kind in kinds.items() if kind]
