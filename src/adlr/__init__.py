"""PyTorch optimizers that find their own learning rate."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adlr.control import averaged, current_lr, diagnostics, set_adapting
    from adlr.optimizers import AdLR, AdLRAdamW, AdLRMuon

__version__ = "0.1.0"
__all__ = ["AdLR", "AdLRAdamW", "AdLRMuon", "averaged", "current_lr", "diagnostics", "set_adapting"]


def __getattr__(name: str) -> Any:
    # On first use, so that `adlr --help` need not load torch.
    if name not in __all__:
        raise AttributeError(f"module 'adlr' has no attribute {name!r}")
    module = "adlr.optimizers" if name.startswith("AdLR") else "adlr.control"
    value = globals()[name] = getattr(import_module(module), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
