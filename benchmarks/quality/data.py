"""Pictures and text for the workloads, cut down so that a run takes seconds."""

import ast
import hashlib
import os
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import HashingVectorizer
from torch.nn.utils.rnn import pad_sequence

from adlr.lab.tasks.data import cifar10, idx

STDLIB_SHA256 = "67b57e333edbb49846cffdb6993816cf92ba7be9540dd43cb5b7a730b2ec81ae"
HASHES = 8_192
PACKAGES = ("asyncio", "email", "logging", "multiprocessing", "unittest", "xml")
DOCUMENTED = (
    *("asyncio/*", "email/*", "logging/*", "unittest/*", "importlib/*", "xml/*/*", "http/*"),
    *("urllib/*", "multiprocessing/*", "tkinter/*", "_pydecimal", "tarfile", "turtle", "mailbox"),
    *("inspect", "ipaddress"),
)


@cache
def cifar(shrink=2, held_out=4_000):
    """CIFAR-10 at 16 x 16, standardised: (train, held out), each (pixels, labels)."""
    path = os.environ.get("CIFAR10")
    pictures = cifar10.read(Path(path) if path else cifar10.download())
    return tuple(
        ((F.avg_pool2d(pixels[:count].float(), shrink) - 120) / 60, labels[:count])
        for (pixels, labels), count in ((pictures.train, 50_000), (pictures.test, held_out))
    )


def raw(standardised):
    return standardised * 60 + 120


@cache
def fashion():
    """Fashion-MNIST (Xiao, Rasul and Vollgraf) at 14 x 14, from 0 to 1."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    pictures = idx.read(folder)
    return tuple(
        (F.avg_pool2d(pixels[:count] / 255, 2), labels[:count])
        for (pixels, labels), count in ((pictures.train, 60_000), (pictures.test, 4_000))
    )


@cache
def stdlib():
    """The text of one release, since the stored results would not hold for another's."""
    folder = Path(os.environ.get("PYTHON_LIB", "Python-3.11.7/Lib"))
    code = "".join(path.read_text("utf-8") for path in sorted(folder.glob("[a-m]*.py")))
    if hashlib.sha256(code.encode()).hexdigest() != STDLIB_SHA256:
        raise ValueError(f"{folder} is not Python 3.11.7's Lib folder: set PYTHON_LIB to that")
    return folder


def source(pattern):
    return "\n".join(path.read_text("utf-8") for path in sorted(stdlib().glob(pattern)))


@cache
def text(kind):
    """Python's standard library as "code", its reference as "prose", or WordNet's "glosses"."""
    if kind == "glosses":
        return ". ".join(gloss for gloss, _ in glosses())
    if kind == "code":
        return " ".join(source("[a-m]*.py").split())
    topics = ast.literal_eval(ast.parse(source("pydoc_data/topics.py")).body[-1].value)
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return " ".join(dict.fromkeys(paragraphs))  # topics repeat each other


@cache
def docstrings():
    """Pairs of a docstring and the number of the standard module that it is from."""
    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    labels = {}
    for label, pattern in enumerate(DOCUMENTED):
        trees = (ast.parse(path.read_bytes()) for path in sorted(stdlib().glob(f"{pattern}.py")))
        nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, kinds))
        labels |= dict.fromkeys(filter(None, map(ast.get_docstring, nodes)), label)
    return list(labels.items())


@cache
def glosses():
    """Pairs of a noun's definition and its category, of 26, from Princeton's WordNet 3.0."""
    path = Path(os.environ.get("WORDNET", "/usr/share/wordnet"), "data.noun")
    lines = [line for line in path.read_text().splitlines() if not line.startswith(" ")][::4]
    return [(line.partition("|")[2].strip(), int(line.split()[1]) - 3) for line in lines]


def split_rows(rows, held_out):
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[held_out:], rows[:held_out]


def split_columns(columns, held_out):
    return tuple(zip(*(split_rows(column, held_out) for column in columns), strict=True))


def padded(rows, value):
    return pad_sequence([torch.tensor(row) for row in rows], True, value)


@cache
def bags(texts, length):
    """The words of each text, hashed, and padded with 0."""
    counts = HashingVectorizer(n_features=HASHES - 1).transform(texts)
    return padded([[int(word) + 1 for word in row.indices[:length]] or [0] for row in counts], 0)


def windows(tokens, length, held_out):
    """Cuts a token stream into windows that do not overlap: (train, held out)."""
    return split_rows(tokens.unfold(0, length, length), held_out)


@cache
def characters(kind):
    return torch.tensor(list(text(kind).encode("ascii", "ignore")))


def frequent(tokens, size):
    """Keeps the `size` commonest tokens: (the stream renumbered, their old numbers)."""
    kept = tokens.bincount().argsort(descending=True, stable=True)[:size]
    numbers = torch.full((int(tokens.max()) + 1,), -1).index_put_((kept,), torch.arange(size))
    stream = numbers[tokens]
    return stream[stream >= 0], kept


@cache
def tokenised(model_name, passage):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name, model_max_length=10**9)
    return torch.tensor(tokenizer(passage, add_special_tokens=False).input_ids)
