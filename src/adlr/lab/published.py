"""The protocol and Table 1 of Georgakopoulos and Plagianakos (2017)."""

from adlr.lab.settings import Setup

RATES = [1e-2, 1e-3, 1e-4, 1e-5]
PROTOCOL = {
    "data": "cifar10",
    "model": "paper",
    "optimizer": ["adlr:caffe", "sgd", "adam"],
    "seeds": 100,
    "steps": 80_000,
    "validation": 0.0,
    "search": False,
    "anneal": False,
    "out": "runs/paper",
}
TABLE = {
    "AdLR": [
        *("78.4±0.7 (win, win)", "78.4±0.5 (tie, win)"),
        *("78.3±0.7 (win, tie)", "78.0±0.5 (win, win)"),
    ],
    "SGD": ["62.3±1.9", "78.9±0.6", "75.0±0.3", "59.3±0.4"],
    "Adam": ["17.2±8.3", "74.7±1.0", "78.1±0.5", "68.7±0.5"],
}


def applies_to(setup: Setup) -> bool:
    """Whether this is the paper's experiment, at whatever length."""
    same = (setup.data, setup.batch_size) == ("CIFAR-10", 100) and setup.model.startswith("paper")
    return same and not (setup.augment or setup.anneal or setup.search)
