"""The three optimizers."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, Unpack

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from adlr.checks import require_choice
from adlr.directions import Direction
from adlr.directions.adamw import AdamW
from adlr.directions.muon import Muon
from adlr.directions.sgd import Sgd
from adlr.directions.velocity import Velocity
from adlr.options import DEFAULT_LR, Options
from adlr.rule_optimizer import RuleOptimizer
from adlr.rules import Rule
from adlr.rules.caffe import Caffe
from adlr.rules.drift import Drift
from adlr.rules.paper import Paper
from adlr.tensors.buckets import Group, members
from adlr.tensors.matrices import hidden_matrices, left_out_by_name, stacks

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
        momentum, nesterov, maximize: as in `torch.optim.SGD`.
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
        lr: float | Tensor = DEFAULT_LR,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        rule: str = "drift",
        *,
        nesterov: bool = False,
        maximize: bool = False,
        gamma1: float | None = None,
        gamma2: float | None = None,
        gamma3: float | None = None,
        product: Literal["cosine", "raw"] | None = None,
        pretrained: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        require_choice("rule", rule, RULES)
        settings = {"gamma1": gamma1, "gamma2": gamma2, "gamma3": gamma3, "product": product}
        settings["pretrained"] = pretrained
        given: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
        for key in given:
            if rule != (owner := "drift" if key == "pretrained" else "paper"):
                raise ValueError(f"the {rule} rule has no {key}: only the {owner} rule has")
        if nesterov and rule == "caffe":
            raise ValueError("the caffe rule has no nesterov: its solver has none")
        rule_type, direction_type = RULES[rule]
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        defaults |= {"nesterov": nesterov, "maximize": maximize}
        super().__init__(params, defaults, rule_type(**given), direction_type(), **options)


class AdLRAdamW(RuleOptimizer):
    """AdamW, at a rate that the `drift` rule finds.

    Say how the run ends: give `total_steps`, or use a scheduler that decays, or set `average`.

    Args:
        params: a module, parameters or groups.
        lr: only ratios of `lr` matter, between groups and over time.
        betas, eps, amsgrad, maximize: as in `torch.optim.AdamW`.
        weight_decay: each step multiplies the weights by `1 - applied rate * weight_decay`.
        pretrained: whether the weights are trained already, which calls for a far lower rate.
            By default that is read from each matrix at the first step.
        total_steps: how often `step` will be called. It turns on the annealing.
        min_lr, max_lr: bounds on the rate before any decay.
        average: keep an average of the weights, for `adlr.averaged`. It costs a copy of them.
        keep_best: prepare for `adlr.validate` from the start, and not from its first call.
        shard_group: under FSDP1, the process group that the parameters are split over.
        capturable: keep the rule's numbers on the GPU, for a CUDA graph. Eager steps cost more.
        fused, foreach: are accepted, and change nothing.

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
        lr: float | Tensor = DEFAULT_LR,
        betas: tuple[float, float] = BETAS,
        eps: float = EPS,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        pretrained: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": amsgrad, "maximize": maximize}
        super().__init__(params, defaults, Drift(pretrained), AdamW(), **options)


class AdLRMuon(RuleOptimizer):
    """Muon for hidden matrices and AdamW for the rest, at a rate that `drift` finds.

    Args:
        params: best a module, whose embeddings, head, norms and biases then get AdamW. Named
            parameters are told apart by their names. Bare ones get Muon if they are matrices or
            convolutions with at most 20,000 rows.
            A group's `"muon": True` or `False` overrides that.
        lr, weight_decay, maximize, pretrained, **options: as for `AdLRAdamW`.
        momentum, nesterov: Muon's.
        betas, eps, amsgrad: for the parameters that get AdamW.

    Example:
        >>> optimizer = adlr.AdLRMuon(model, total_steps=10_000)
        >>> [(group["muon"], len(group["params"])) for group in optimizer.param_groups]
        [(True, 1), (False, 3)]
    """

    name = "AdLRMuon"

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = DEFAULT_LR,
        momentum: float = 0.85,
        weight_decay: float = 0.0,
        *,
        betas: tuple[float, float] = BETAS,
        eps: float = EPS,
        nesterov: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
        pretrained: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        adamw = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"nesterov": nesterov and momentum > 0, "amsgrad": amsgrad, "maximize": maximize}
        defaults, muon = {**adamw, **flags, "momentum": momentum, "muon": None}, Muon()
        super().__init__(params, defaults, Drift(pretrained), muon, **options)
        if isinstance(params, nn.Module):
            muon.stacks = stacks(params)
        _leave_out_by_name(self.param_groups)
        everyone = members(self.param_groups)
        training = [(weight, group) for weight, group in everyone if weight.requires_grad]
        if not any(muon.orthogonalises(*member) for member in training or everyone):
            warnings.warn(
                "AdLRMuon found no hidden matrix to train, so it acts as AdLRAdamW: use that, "
                'or mark a group of matrices with "muon": True',
                stacklevel=2,
            )

    def _groups_of(self, model: nn.Module) -> ParamsT:
        hidden, weights = hidden_matrices(model), list(model.parameters())
        kinds = {muon: [w for w in weights if (w in hidden) == muon] for muon in (True, False)}
        return [{"params": kind, "muon": muon} for muon, kind in kinds.items() if kind]


def _leave_out_by_name(groups: list[Group]) -> None:
    named = [g for g in groups if len(g.get("param_names", ())) == len(g["params"]) > 0]
    pairs = [pair for g in named for pair in zip(g["param_names"], g["params"], strict=True)]
    left_out = left_out_by_name(pairs)
    for group in named:
        if group["muon"] is None:
            group["muon"] = tuple(False if w in left_out else None for w in group["params"])
