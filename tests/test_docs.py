import doctest
import re

import pytest
import torch
from snippets import ROOT, examples
from torch import nn

import adlr

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def small_model():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))


@pytest.mark.parametrize("name", adlr.__all__)
def test_the_docstrings(name):
    names = {"adlr": adlr, "torch": torch, "model": small_model()}
    tests = doctest.DocTestFinder(recurse=False).find(getattr(adlr, name), globs=names)
    assert [doctest.DocTestRunner().run(test).failed for test in tests] == [0]
    assert f"{name}(" in (ROOT / "docs/api.md").read_text("utf-8")


def test_the_api_page():
    torch.manual_seed(0)
    names = {}
    for heading in ("API", "Validation", "`Adaptive`", "Functions", "Saved state"):
        exec(examples("docs/api.md", heading)[0], names)
    assert names["loss"] < 0.5 * names["y"].var()
    assert names["best"] < 0.5 * names["y"].var()
    assert adlr.current_lr(names["longer"]) == adlr.current_lr(names["optimizer"]) > 0


def test_the_readme():
    names = {"model": small_model(), "evaluate": lambda model: model(torch.ones(4)).abs()}
    exec("".join(examples("README.md", "adlr")), names)
    assert isinstance(names["optimizer"], adlr.AdLRAdamW)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text("utf-8")
    paths = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths += [ROOT / "tests" / name for name in re.findall(r"`(test_\w+\.py)`", text)]
    assert [path for path in paths if not path.exists()] == []
