"""When Python looks for cycles. A full search walks all of torch, for a fifth of a second."""

import atexit
import gc
from functools import cache


def search_seldom() -> None:
    """Full searches would take a quarter of the time for imports, and most of that for exit."""
    gc.set_threshold(*gc.get_threshold()[:2], 1_000)
    atexit.register(gc.freeze)


def collect() -> None:
    """Slow only the first time: what outlives that is taken to be the libraries."""
    gc.collect()
    _spare_survivors()


_spare_survivors = cache(gc.freeze)
