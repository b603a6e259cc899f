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
from hypothesis import given
from hypothesis import strategies as st

from adlr.lab import store
from adlr.lab.settings import Method, Run, Setup
from adlr.lab.stats import Cell, verdict


def result(run, score, validation=0.5):
    """A score of None is a run that diverged."""
    curve = {"steps": [1, 2], "values": [0.5, 0.25]}
    scores = {f"test_{run.setup.metric}": score, f"validation_{run.setup.metric}": validation}
    return (
        dict.fromkeys(store.Result.__annotations__)
        | scores
        | {
            "format": 1,
            "settings": run.as_json(),
            "seed": run.seed,
            "versions": {"adlr": "0"},
            "diverged": score is None,
            "curves": dict.fromkeys(store.CURVES, curve),
        }
    )


def study(cells, missing=0, data="made up", **setup):
    """Stores {(optimizer, rate): (test scores, validation score)}, and reports on it."""
    setup = Setup(data, "", "small", 2, 1, **setup)
    runs = [
        (Run(setup, Method(name, lr=rate), seed), score, validation)
        for (name, rate), (scores, validation) in cells.items()
        for seed, score in enumerate(scores)
    ]
    with store.claim(Path("o"), "compare", [run for run, *_ in runs]):
        for run, *scores in runs[: len(runs) - missing]:
            store.write_result(Path("o/runs", run.name), result(run, *scores))
        return " ".join(adlr("report o").split())  # while the study holds the folder


def cell(scores, metric="accuracy"):
    return Cell(metric, [{f"test_{metric}": s, "diverged": s is None} for s in scores])


def exact_verdict(a, b):
    """The rank-sum test by counting every way to deal the ranks."""
    ranks = [sorted(a + b).index(value) for value in a]
    centre = len(a) * (len(a + b) - 1) / 2
    deals = [sum(deal) for deal in itertools.combinations(range(len(a + b)), len(a))]
    if sum(abs(total - centre) >= abs(sum(ranks) - centre) for total in deals) >= 0.05 * len(deals):
        return "="
    return "+" if sum(ranks) > centre else "-"


@given(
    st.lists(st.floats(0, 1), min_size=12, max_size=12, unique=True),
    st.integers(4, 8),
    st.floats(-1, 1),
)
def test_marks_agree_with_an_exact_count(values, count, shift):
    a, b = [value + shift for value in values[:count]], values[count:]
    if len({*a, *b}) == 12:
        assert verdict(cell(a), cell(b)) == exact_verdict(a, b)
        assert verdict(cell(b, "loss"), cell(a, "loss")) == exact_verdict(a, b)


def test_diverged_runs_rank_last_and_three_seeds_decide_nothing():
    assert verdict(cell([0.1] * 5), cell([0.9] + [None] * 9)) == "+"
    assert verdict(cell([None] * 4), cell([None] * 4)) == "="
    assert verdict(cell([0.9] * 3), cell([0.1] * 3)) == "?"


LOW, HIGH = [0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8]


def test_table_1():
    output = study(
        {
            ("adlr", 0.1): (HIGH, 0),
            ("sgd", 0.1): (LOW, 0),
            ("adam", 0.1): ([0.5, None, 0.7, 0.9], 0),
        }
    )
    assert "adlr 65.0±12.9 +/= sgd 25.0±12.9 adam 70.0±20.0 (1 of 4 diverged)" in output
    assert "too few" not in output
    rows = list(csv.DictReader(Path("o/report/table.csv").read_text().splitlines()))
    assert (rows[0]["against sgd"], rows[2]["diverged"]) == ("better", "1")
    assert float(rows[0]["mean_accuracy"]) == pytest.approx(0.65)
    assert len(Path("o/report/runs.csv").read_text().splitlines()) == 13


def test_an_unfinished_study_with_too_few_seeds():
    output = study({("adlr", None): (HIGH[:3], 0), ("sgd", 0.1): (LOW[:3], 0)}, missing=1)
    assert "adlr (needs none) 60.0±10.0 sgd 15.0±7.1 (n=2)" in output
    assert "Unfinished: 5 of 6 runs" in output
    assert "too few seeds for the test to reject anything" in output


@pytest.mark.parametrize(
    ("metric", "best"), [("accuracy", "1e-2 90.0 25.0"), ("loss", "1e-3 (edge) 0.2 0.65")]
)
def test_the_best_rate_is_picked_on_validation(metric, best):
    cells = {
        ("sgd", 0.1): ([1, 1, 1, None], 1),
        ("sgd", 0.01): (LOW, 0.9),
        ("sgd", 0.001): (HIGH, 0.2),
    }
    assert f"sgd {best}" in study(cells, validation=9, metric=metric)


def test_names_stay_text_in_every_format():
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
    for figure in ("test", "rate", "loss", "sensitivity"):
        assert {name, "_sgd"} <= set(ElementTree.fromstring(parts[f"{figure}.svg"]).itertext())


MEASURE = """<iframe src="report.html" width="360" onload="
  const page = this.contentDocument, style = getComputedStyle(page.querySelector('svg text'));
  document.body.textContent = ['found', page.documentElement.scrollWidth, style.fill].join('|')
"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize(("scheme", "ink"), [(1, "rgb(0, 0, 0)"), (0, "rgb(255, 255, 255)")])
def test_in_chromium_the_page_fits_a_phone_and_follows_dark_mode(scheme, ink):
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
