"""Which runs a study still wants, given those that it has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from adlr.lab.results import Result, best_of, has_failed, merit
from adlr.lab.run.methods import Entry
from adlr.lab.settings import SEARCH_SEED, Method, Run, Setup

STRIDE, FINEST = 4, 2.1  # factors between rates: beyond the grid, and at most beside the best
BOUNDS = (1e-8, 1e3)


def wanted(
    setup: Setup, entries: Sequence[Entry], seeds: int, results: Mapping[Run, Result]
) -> list[Run]:
    """Searches come first, since other runs wait for them. Then it goes seed by seed."""
    first, runs = SEARCH_SEED + setup.search, []
    reported = range(first, first + seeds)
    for method, rates, extends in entries:

        def run(rate: float | None, seed: int, method: Method = method) -> Run:
            return Run(setup, replace(method, lr=rate), seed)

        if setup.search and (extends or len(rates) > 1):
            runs += _search(run, [*filter(None, rates)], extends, reported, results)
        else:
            runs += [run(rate, seed) for rate in rates for seed in reported]
    return sorted({run: 0 for run in runs if run not in results}, key=lambda run: run.seed)


def _search(
    run: Callable[[float, int], Run],
    rates: Sequence[float],
    extends: bool,
    seeds: range,
    results: Mapping[Run, Result],
) -> list[Run]:
    """The next rates to try on one seed, or once the best is known, its runs on the others."""
    setup, tried = run(1, 0).setup, dict[float, Result]()
    while rates:
        if any(run(rate, SEARCH_SEED) not in results for rate in rates):
            return [run(rate, SEARCH_SEED) for rate in rates]
        tried |= {rate: results[run(rate, SEARCH_SEED)] for rate in rates}
        grid = sorted(tried)
        merits = {rate: merit(tried[rate], setup) for rate in grid}
        best = best_of(merits, setup)
        # Where nothing has learnt, the best is mere noise, and the way may lie on either side.
        lost = all(has_failed(result, setup) for result in tried.values())
        near = [grid[0] / STRIDE, grid[-1] * STRIDE] if lost else _beside(best, grid)
        rates = [float(f"{r:.4g}") for r in near if extends and BOUNDS[0] <= r <= BOUNDS[1]]
    # A rate that only some seeds survive is no tuned rate, and gives way to the next best.
    left = {rate: merits[rate] for rate in grid if not has_failed(tried[rate], setup)}
    while True:
        runs = [run(best, seed) for seed in seeds]
        left.pop(best, None)
        failed = any(has_failed(results[r], setup) for r in runs if r in results)
        if not (left and failed and all(r in results for r in runs)):
            return runs
        best = best_of(left, setup)


def _beside(best: float, grid: Sequence[float]) -> list[float]:
    """Beyond the grid while the best is at its edge, and then halfway to each neighbour."""
    at = grid.index(best)
    beyond = [best / STRIDE] * (at == 0) + [best * STRIDE] * (at == len(grid) - 1)
    far = [rate for rate in grid[at - 1 : at + 2] if max(rate / best, best / rate) > FINEST]
    return beyond or [math.sqrt(best * rate) for rate in far]
