"""Each rival gets a rate that is tuned, and a schedule."""

import math
from dataclasses import replace

import pytest
from commandline import adlr, results
from hypothesis import given
from hypothesis import strategies as st

from adlr.lab.run.methods import entry
from adlr.lab.settings import Setup
from adlr.lab.study.search import wanted

SETUP = Setup("", "", "", 1, 1, metric="loss", validation=9, search=True)


def searched(loss_at, text="sgd", rates=()):
    """The rates that the search tries, and the rate of each reported run, for a made-up loss."""
    found = {}
    while runs := wanted(SETUP, [entry(text, rates)], 2, found):
        for run in runs:
            curve = {"steps": [1], "values": [loss_at(run.method.lr, run.seed)]}
            curves = {"validation_loss": curve, "test_loss": curve}
            found[run] = {"diverged": False, "curves": curves, "untrained": 100}
    return [[run.method.lr for run in found if bool(run.seed) == kind] for kind in (False, True)]


@given(st.floats(-6, 1), st.lists(st.sampled_from([1e-4, 1e-3, 3e-2, 1.0]), unique=True))
def test_the_grid_grows_until_its_best_rate_has_close_neighbours(exponent, rates):
    tried, (best, again) = searched(lambda rate, _: abs(math.log10(rate) - exponent), rates=rates)
    below, above = max(r for r in tried if r < best), min(r for r in tried if r > best)
    assert best == again
    assert best / 2.1 <= below <= 10**exponent <= above <= best * 2.1


@pytest.mark.parametrize("alive", [1e-6, 10])
def test_it_finds_its_way_out_of_rates_that_learn_nothing(alive):
    def loss(rate, _):
        distance = abs(math.log10(rate / alive))
        return distance if distance < 0.5 else 101 + math.sin(1e9 * rate)

    assert searched(loss)[1] == pytest.approx([alive] * 2, rel=0.5)


def test_a_rate_that_another_seed_does_not_survive_gives_way():
    def loss(rate, seed):
        return 200 if seed == 2 and rate > 0.05 else abs(math.log(rate / 0.06))

    assert searched(loss)[1] == [0.064, 0.064, 0.032, 0.032]


def test_rates_that_a_user_names_are_kept_to():
    assert searched(lambda rate, _: rate, "sgd,lr=[1,2]") == [[1, 2], [1, 1]]
    assert searched(lambda rate, _: rate, "sgd,lr=2") == [[], [2, 2]]
    runs = wanted(replace(SETUP, search=False), [entry("sgd", [1, 2])], 2, {})
    assert [(run.method.lr, run.seed) for run in runs] == [(1, 0), (2, 0), (1, 1), (2, 1)]


def test_the_default_contest_is_fair():
    output = adlr("compare --steps 20 --tests 2 --seeds 2 --out o")
    assert "(edge)" not in output
    for name in ("adamw", "sgd"):
        own = [run for run in results("o").values() if run["settings"]["optimizer"] == name]
        grid = sorted(run["settings"]["lr"] for run in own if run["seed"] == 0)
        assert all(grid[0] < run["settings"]["lr"] < grid[-1] for run in own if run["seed"])
        last = next(run for run in own if run["seed"] == 2)
        assert last["curves"]["lr"]["values"][-1] == pytest.approx(last["settings"]["lr"] / 19)
        assert last["curves"]["validation_loss"]["steps"] == [10, 20]
    assert " runs ━" not in adlr("compare --steps 20 --tests 2 --seeds 2 --out o")
