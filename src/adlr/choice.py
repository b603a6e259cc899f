"""The choice among the three classes."""

from typing import Any, Unpack

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, StateDict

from adlr.optimizers import AdLRAdamW, AdLRMuon
from adlr.options import Options
from adlr.rules.drift.survey import FRESH, Facts, examine, sort
from adlr.state.shared import KEY
from adlr.tensors.matrices import hidden_matrices

CLASSES: dict[str, type[AdLRAdamW | AdLRMuon]] = {"AdLRAdamW": AdLRAdamW, "AdLRMuon": AdLRMuon}
DEEPEST_MLP = 7  # hidden layers: more of them are rather a transformer with norms of its own
CONVOLUTION = nn.modules.conv._ConvNd
NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def auto(
    model: nn.Module,
    *,
    weight_decay: float = 0.0,
    pretrained: bool | None = None,
    **options: Unpack[Options],
) -> AdLRAdamW | AdLRMuon:
    """The optimizer for this model: `AdLRMuon` to train from scratch, `AdLRAdamW` to fine-tune.

    Say how the run ends: give `total_steps`, or use a scheduler that decays, or set `average`.

    Args:
        model: the module to train. One that may be part of a GAN, and has no norm, gets AdamW.
        weight_decay, pretrained, **options: as for `AdLRAdamW`; `total_steps` is among them.

    Example:
        >>> model = torch.nn.TransformerEncoderLayer(32, nhead=2, dim_feedforward=64)
        >>> type(adlr.auto(model, total_steps=10_000)).__name__
        'AdLRMuon'
        >>> type(adlr.auto(model, total_steps=10_000, pretrained=True)).__name__
        'AdLRAdamW'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"auto takes the model itself, not {type(model).__name__}")
    settings: dict[str, Any] = {"weight_decay": weight_decay, "pretrained": pretrained, **options}
    optimizer = _build(AdLRMuon if _suits_muon(model, pretrained) else AdLRAdamW, model, settings)

    def become_the_saved_class(_: Optimizer, saved: StateDict) -> None:
        """A resumed run's weights look trained by now, but it goes on as it began."""
        groups = saved.get("param_groups") or [{}]
        name = groups[0][KEY]["optimizer"] if KEY in groups[0] else "AdLRAdamW"  # or torch's AdamW
        other = CLASSES.get(name, type(optimizer))
        if other is not type(optimizer) and not optimizer.state:
            twin = _build(other, model, settings)
            twin.load_state_dict(saved)  # so that a state which is refused changes nothing
            optimizer.__class__, optimizer.defaults = other, twin.defaults
            vars(optimizer._keeper).update(vars(twin._keeper))

    optimizer.register_load_state_dict_pre_hook(become_the_saved_class)
    return optimizer


def _build(
    kind: type[AdLRAdamW | AdLRMuon], model: nn.Module, settings: dict[str, Any]
) -> AdLRAdamW | AdLRMuon:
    """Either class gets one group, so that a scheduler still fits after a change of class."""
    optimizer = kind(model, **settings)
    if kind is AdLRMuon:
        hidden, weights = hidden_matrices(model), list(model.parameters())
        group = {"params": weights, "muon": tuple(weight in hidden for weight in weights)}
        optimizer.param_groups[:] = [optimizer.param_groups[0] | group]
    return optimizer


def _suits_muon(model: nn.Module, pretrained: bool | None) -> bool:
    hidden = hidden_matrices(model)
    if pretrained or _may_play_in_a_gan(model, hidden):
        return False
    # Frozen matrices count, since they may be the trained body. Quantised ones always are.
    if any(weight.is_meta or not weight.is_floating_point() for weight in hidden):
        return False
    matrices: dict[Tensor, None] = {w: None for w in model.parameters() if w in hidden}
    everyone = dict(zip(matrices, examine(matrices), strict=True))
    training = [facts for weight, facts in everyone.items() if weight.requires_grad]
    return all(_mostly_fresh(some, pretrained) for some in (list(everyone.values()), training))


def _may_play_in_a_gan(model: nn.Module, hidden: set[Tensor]) -> bool:
    """An MLP, or a network that gives a picture or one score. Muon needs norms to train a GAN."""
    if any(isinstance(layer, NORMS) for layer in model.modules()):
        return False
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Linear, CONVOLUTION))]
    if not (layers and hidden <= {*nn.ModuleList(layers).parameters()}):  # recurrent, for one
        return False
    mlp = len(layers) == len(linear) and len(hidden) <= DEEPEST_MLP
    return mlp or not isinstance(layers[-1], nn.Linear) or layers[-1].out_features == 1


def _mostly_fresh(matrices: list[Facts], pretrained: bool | None) -> bool:
    parts = sort(matrices, pretrained)
    return 2 * sum(parts[facts] == FRESH for facts in matrices) > len(matrices)
