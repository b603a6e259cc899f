"""When Python looks for cycles. A full search walks all of torch, for a fifth of a second."""

import atexit
import gc
from functools import cache


def search_seldom() -> None:
    """Full searches would take a quarter of the time for imports."""
    gc.set_threshold(*gc.get_threshold()[:2], 1_000)


def collect() -> None:
    """Slow only the first time: what outlives that is taken to be the libraries."""
    gc.collect()
    _spare_survivors()


@cache
def _spare_survivors() -> None:
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extensions such as Triton report their objects as leaked
