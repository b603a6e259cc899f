"""PyTorch optimizers that find their own learning rate."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adlr.adaptive import Adaptive
    from adlr.choice import auto
    from adlr.control import averaged, current_lr, diagnostics, explain, set_adapting
    from adlr.optimizers import AdLR, AdLRAdamW, AdLRMuon

__version__ = "0.2.0"
__all__ = [
    "AdLR",
    "AdLRAdamW",
    "AdLRMuon",
    "Adaptive",
    "auto",
    "averaged",
    "current_lr",
    "diagnostics",
    "explain",
    "set_adapting",
]
_MODULES = {"Adaptive": "adaptive", "auto": "choice"}


def __getattr__(name: str) -> Any:
    # On first use, so that `adlr --help` need not load torch.
    if name not in __all__:
        raise AttributeError(f"module 'adlr' has no attribute {name!r}")
    module = _MODULES.get(name, "optimizers" if name.startswith("AdLR") else "control")
    value = globals()[name] = getattr(import_module(f"adlr.{module}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
