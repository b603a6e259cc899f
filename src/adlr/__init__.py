"""PyTorch optimizers that find their own learning rate."""

# Imported on first use, so that `adlr --help` need not load torch.
__lazy_modules__ = [
    "adlr.adaptive",
    "adlr.choice",
    "adlr.control",
    "adlr.optimizers",
    "adlr.validation",
]

from adlr.adaptive import Adaptive
from adlr.choice import auto
from adlr.control import averaged, current_lr, diagnostics, explain, set_adapting
from adlr.optimizers import AdLR, AdLRAdamW, AdLRMuon
from adlr.validation import forget_best, load_best, validate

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
    "forget_best",
    "load_best",
    "set_adapting",
    "validate",
]
