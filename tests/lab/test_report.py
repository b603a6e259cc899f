import csv
import itertools
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commandline import adlr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import rankdata

from adlr.lab.report.stats import Cell, compared
from adlr.lab.results import Merit, Result, best_of
from adlr.lab.settings import Method, Run, Setup
from adlr.lab.study import store


def result(run, score, validation=0.5, untrained=None):
    """A score of None is a run that diverged. A pair is the scores of two checks."""

    def curve(values):
        return {
            "steps": [1, 2],
            "values": values if isinstance(values, tuple) else (values / 2, values),
        }

    curves = dict.fromkeys(("loss", "lr", "test_loss", "validation_loss"), curve(0.5))
    curves[f"test_{run.setup.metric}"] = curve(score or 0.0)
    curves[f"validation_{run.setup.metric}"] = curve(validation)
    found = {"format": 2, "settings": run.as_json(), "seed": run.seed, "versions": {"adlr": "0"}}
    found |= {"diverged": score is None, "curves": curves, "seconds": 3.0, "steps_done": 2}
    return dict.fromkeys(Result.__annotations__) | found | {"untrained": untrained}


def study(cells, missing=0, data="made up", untrained=None, **setup):
    """Stores {(optimizer, rate): (test scores, validation score)}, and reports on it."""
    setup = Setup(data, "", "small", 2, 1, **setup)
    runs = [
        (Run(setup, Method(name, lr=rate), seed), score, validation)
        for (name, rate), (scores, validation) in cells.items()
        for seed, score in enumerate(scores, setup.search and not rate)
    ]
    with store.claim(Path("o"), "compare", setup, [run for run, *_ in runs]):
        for run, *scores in runs[: len(runs) - missing]:
            store.write_result(Path("o/runs", run.name), result(run, *scores, untrained))
        return " ".join(adlr("report o").split())  # while the study holds the folder


def cell(scores, metric="accuracy"):
    run = Run(Setup("", "", "", 2, 1, metric=metric), Method(""), 0)
    return Cell(run.setup, None, [result(run, score) for score in scores])


def exact_p(a, b):
    """The rank-sum test by counting every way to deal the ranks."""
    ranks = rankdata(a + b)
    ours, deals = (
        sum(ranks[: len(a)]),
        [sum(deal) for deal in itertools.combinations(ranks, len(a))],
    )
    return min(
        1, 2 * min(sum(d <= ours for d in deals), sum(d >= ours for d in deals)) / len(deals)
    )


@settings(max_examples=25)
@given(st.lists(st.integers(1, 6), min_size=10, max_size=10), st.integers(4, 6), st.integers(0, 4))
def test_verdicts_agree_with_an_exact_count_also_with_ties(values, count, shift):
    a, b = [value + shift for value in values[:count]], values[count:]
    p, ahead = exact_p(a, b), rankdata(a + b)[:count].mean() > 5.5
    expected = "tie" if p >= 0.05 else "win" if ahead else "loss"
    assert compared(cell(a), cell(b)) == (expected, pytest.approx(p))
    assert compared(cell(b, "loss"), cell(a, "loss"))[0] == expected


def test_a_tie_can_undo_a_win():
    assert compared(cell([4, 5, 6, 7]), cell([1, 2, 3, 4])) == ("tie", pytest.approx(4 / 70))


def test_diverged_runs_rank_last_and_three_seeds_decide_nothing():
    assert compared(cell([0.1] * 5), cell([0.9] + [None] * 9))[0] == "win"
    assert compared(cell([None] * 4), cell([None] * 4))[0] == "tie"
    assert compared(cell([0.9] * 3), cell([0.1] * 3))[0] == "?"


LOW, HIGH = [0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8]


def test_table_1():
    output = study(
        {
            ("adlr", 0.1): (HIGH, 0),
            ("sgd", 0.1): (LOW, 0),
            ("adam", 0.1): ([0.5, None, 0.7, 0.9], 0),
        }
    )
    assert "adlr 65.0±12.9 (win, tie) sgd 25.0±12.9 adam 70.0±20.0 (1 of 4 diverged)" in output
    assert "too few" not in output
    rows = list(csv.DictReader(Path("o/report/table.csv").read_text().splitlines()))
    assert (rows[0]["against sgd"], rows[2]["diverged"]) == ("better", "1")
    assert float(rows[0]["mean_accuracy"]) == pytest.approx(0.65)
    assert len(Path("o/report/runs.csv").read_text().splitlines()) == 13


def test_an_unfinished_study_with_too_few_seeds():
    output = study({("adlr", None): (HIGH[:3], 0), ("sgd", 0.1): (LOW[:3], 0)}, missing=1)
    assert "adlr 60.0±10.0 sgd 15.0±7.1 (n=2)" in output
    assert "Unfinished: 5 of 6 runs" in output
    assert "too few seeds for the test to reject anything" in output


@pytest.mark.parametrize(
    ("metric", "best"), [("accuracy", "1e-2 25.0±12.9"), ("loss", "1e-3 (edge) 0.325")]
)
def test_the_best_rate_is_picked_on_validation(metric, best):
    cells = {
        ("sgd", 0.1): ([1, 1, 1, None], 1),
        ("sgd", 0.01): (LOW, 0.9),
        ("sgd", 0.001): (HIGH, 0.2),
    }
    assert f"sgd {best}" in study(cells, validation=99, metric=metric)


def test_the_loss_decides_between_accuracies_that_differ_by_an_example_or_two():
    merits = {"lucky": Merit(0.99, 0.3), "sound": Merit(0.98, 0.1), "shy": Merit(0.9, 0.05)}
    setups = [Setup("", "", "", 1, 1, validation=count) for count in (100, 1_000)]
    assert [best_of(merits, setup) for setup in setups] == ["sound", "lucky"]


def test_the_report_answers_first(drawn):
    cells = {
        ("adlr", None): ([(score + 0.1, score) for score in HIGH], (0.9, 0.5)),
        ("sgd", 0.1): ([0.99], 0.1),
        ("sgd", 0.01): ([0.99, *LOW], 0.9),  # the first is the search's, and is not reported
        ("sgd", 0.001): ([0.99], 0.2),
    }
    output = study(cells, validation=99, search=True)
    answer = (
        "adlr beat sgd by 50.0 points: a test accuracy of 75.0% against 25.0%. "
        "That is beyond the noise between seeds (p = 0.029)."
    )
    assert output.startswith(answer)
    assert "The search for sgd's rate took 3 runs, 6 steps and 9.0 s." in output
    assert "adlr its own 75.0±12.9 65.0±12.9 sgd 1e-2 25.0±12.9 25.0±12.9" in output
    assert "steps to 25.0% adlr none 3.0 s 1 sgd 3 runs, 6 steps, 9.0 s 3.0 s 2" in output
    page = Path("o/report.html").read_text("utf-8")
    assert 0 < page.index(answer) < page.index("<table")
    assert "seconds" in Path("o/report/time.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("ours", "untrained", "answer"),
    [
        ([0.2, 0.3, 0.4, 0.5], None, "adlr is ahead of sgd by 10.0 points"),
        ([0.2, 0.3, 0.4, 0.5], None, "so neither has won"),
        (LOW, None, "is level with"),
        (HIGH[:2], None, "too few seeds to say how surely"),
        ([0.9, 0.9, 0.9, None], None, "adlr scored better, but 1 of its 4 runs diverged"),
        (HIGH, 0.85, "25.0±12.9 (4 of 4 dead)"),
        (HIGH, 0.85, "No optimizer won: none did better than chance"),
    ],
)
def test_the_answer_claims_no_more_than_the_runs_show(ours, untrained, answer):
    cells = {("adlr", None): (ours, 0.5), ("sgd", 0.1): (LOW, 0.5)}
    assert answer in study(cells, validation=99, untrained=untrained)


def test_names_stay_text_in_every_format(drawn):
    name = r"=1+1 <script>$x^$|\input{a}_[b](c) & 50%"
    output = study({(name, 0.1): (LOW, 0), ("_sgd", 0.01): (LOW, 0)}, data=name)
    assert "<script>" in output
    page = Path("o/report.html").read_text("utf-8")
    assert "<script" not in page
    assert unescape(page).count(name) >= 3
    assert not re.search(r"""(src|href)=["'](?!#)|url\((?!#)""", page)
    parts = {path.name: path.read_text("utf-8") for path in Path("o/report").iterdir()}
    assert r"=1+1 \<script\>\$x^\$\|\\input{a}\_\[b\](c) \& 50%" in parts["table.md"]
    assert r"\textbackslash{}input\{a\}\_{[}b{]}(c) \& 50\%" in parts["table.tex"]
    for table in ("table.csv", "runs.csv"):
        assert list(csv.reader(parts[table].splitlines()))[1][0] == f"'{name}"
    for figure in ("test", "time", "rate", "loss", "sensitivity"):
        assert {name, "_sgd"} <= set(ElementTree.fromstring(parts[f"{figure}.svg"]).itertext())


MEASURE = """<iframe src="report.html" width="360" onload="
  const page = this.contentDocument, style = getComputedStyle(page.querySelector('svg text'));
  document.body.textContent = ['found', page.documentElement.scrollWidth, style.fill].join('|')
"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize(("scheme", "ink"), [(1, "rgb(0, 0, 0)"), (0, "rgb(255, 255, 255)")])
def test_in_chromium_the_page_fits_a_phone_and_follows_dark_mode(scheme, ink, drawn):
    study({(name, 10.0**-k): (LOW, 0) for name in ("adlr", "sgd") for k in range(2, 6)})
    Path("o/frame.html").write_text(MEASURE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --user-data-dir=profile --dump-dom"
    flags += f" --allow-file-access-from-files --blink-settings=preferredColorScheme={scheme}"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), Path("o/frame.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    width, fill = re.search(r"found\|(\d+)\|([^<\n]+)", dom).groups()
    assert (int(width) <= 360, fill) == (True, ink)
