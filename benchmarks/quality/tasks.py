"""Each function joins a fresh network to its data and its loss."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes

from benchmarks.quality import data, networks, pretrained

VOCABULARY = 1_000


class Task(NamedTuple):
    model: torch.nn.Module
    loss: Callable  # (model, *batch) -> the mean loss
    train: tuple  # tensors with one row per example
    held_out: tuple
    score: Callable | None = None  # (model, *batch) -> the loss and the accuracy
    stream: Callable = lambda batches, steps: batches  # for runs in which something changes
    players: tuple = ()  # (part of the model, its loss), where each has an optimizer of its own


def predicting(model, predict, train, held_out):
    """`predict` takes the model and a batch, and gives logits and their labels."""

    def score(*arguments):
        logits, labels = predict(*arguments)
        return F.cross_entropy(logits, labels), 100 * logits.argmax(1).eq(labels).float().mean()

    return Task(model, lambda *inputs: F.cross_entropy(*predict(*inputs)), train, held_out, score)


def classify(model, splits, examples=None):
    train, held_out = splits
    train = tuple(column[:examples] for column in train)
    return predicting(model, lambda model, x, y: (model(x), y), train, held_out)


def regress(model, train, held_out):
    return Task(model, lambda model, x, y: F.mse_loss(model(x), y), train, held_out)


def diabetes():
    """Ten measurements to a score from 25 to 346 (Efron, Hastie, Johnstone and Tibshirani)."""
    x, y = (torch.tensor(a).float() for a in load_diabetes(return_X_y=True))
    splits = data.split_rows(torch.column_stack([x / x.std(0), y]), 142)
    return regress(networks.mlp(10, 32, 32, 1), *(rows.split(10, 1) for rows in splits))


def inpaint():
    """The lower half of a picture, as raw values from 0 to 255, from its upper half."""
    halves = (pixels.flatten(1).chunk(2, 1) for pixels, _ in data.fashion())
    return regress(networks.mlp(98, 128, 128, 98), *((x, 255 * y) for x, y in halves))


def colour():
    """A 4 x 4 colour picture, as raw values from 0 to 255, from an 8 x 8 grey one."""
    splits = (
        (F.avg_pool2d(x, 2).mean(1), data.raw(F.avg_pool2d(x, 4)).flatten(1))
        for x, _ in data.cifar()
    )
    return regress(networks.mlp(64, 96, 96, 48, activation=torch.nn.GELU), *splits)


def fit_picture():
    """Colour from position, on a strip of four pictures: a network of sines."""
    strip = torch.cat(list(data.cifar()[0][0][:4]), 2)
    positions = torch.cartesian_prod(torch.linspace(-2, 2, 16), torch.linspace(-8, 8, 64))
    splits = data.split_rows(torch.column_stack([positions, strip.flatten(1).T]), 256)

    class Sine(torch.nn.Module):
        def forward(self, x):
            return (2 * x).sin()

    model = networks.mlp(2, 48, 48, 3, activation=Sine)
    return regress(model, *(rows.split([2, 3], 1) for rows in splits))


def next_token(model, train, held_out):
    def predict(model, tokens):
        output = model(tokens[:, :-1])
        return getattr(output, "logits", output).flatten(0, 1), tokens[:, 1:].flatten()

    return predicting(model, predict, (train,), (held_out,))


def next_character(model, kind, length):
    return next_token(model, *data.windows(data.characters(kind), length + 1, 600))


def autoencode():
    splits = ((x,) for x, _ in data.fashion())
    return Task(networks.Vae(196, 128), lambda model, x: model(x), *splits)


def autoencode_grey():
    splits = ((data.raw(x).mean(1) / 255,) for x, _ in data.cifar())
    return Task(networks.Vae(256, 96, 96), lambda model, x: model(x), *splits)


def denoise(model, splits):
    def loss(model, x):
        time, noise = torch.rand(len(x), 1, 1, 1), torch.randn_like(x)
        angle = time * torch.pi / 2
        return F.mse_loss(model(angle.cos() * x + angle.sin() * noise, time), noise)

    return Task(model, loss, *((x,) for x, _ in splits))


def factorise():
    """Completes the matrix of 500 pictures by 196 pixels."""
    matrix = data.fashion()[0][0][:500].flatten(1)
    cells = data.split_rows(torch.cartesian_prod(torch.arange(500), torch.arange(196)), 10_000)

    def loss(model, cell):
        return F.mse_loss(model(*cell.T), matrix[*cell.T])

    return Task(networks.Factors(500, 196, 16, 1e-3), loss, *((rows,) for rows in cells))


@cache
def _words(kind):
    _, numbers = np.unique(re.findall("[a-z]+", data.text(kind).lower()), return_inverse=True)
    return data.frequent(torch.tensor(numbers), VOCABULARY)[0]


def next_word():
    model = networks.gpt(16, 64, 1, tied=True, tokens=VOCABULARY)
    return next_token(model, *data.windows(_words("code"), 17, 600))


def skip_gram(kind="code", rank=24, deviation=1e-2):
    def loss(model, pair):
        contexts = torch.column_stack([pair[:, 1], torch.randint(VOCABULARY, (len(pair), 4))])
        return F.softplus(model(pair[:, :1], contexts) * torch.tensor([-1, 1, 1, 1, 1])).mean()

    splits = data.windows(_words(kind), 2, 10_000)
    return Task(
        networks.Factors(VOCABULARY, VOCABULARY, rank, deviation), loss, *((s,) for s in splits)
    )


def _passages(name, kind, length):
    tokens, vocabulary = data.frequent(data.tokenised(name, data.text(kind)), VOCABULARY)
    return *data.windows(tokens, length, 300), vocabulary


def tune_pythia(kind, examples=None, lora=False):
    train, held_out, vocabulary = _passages(pretrained.PYTHIA, kind, 25)
    model = pretrained.pythia(vocabulary)
    model = pretrained.with_lora(model, ["query_key_value"]) if lora else model
    return next_token(model, train[:examples], held_out)


def tune_bert(kind, examples=None, lora=False):
    def loss(model, tokens):
        hidden = torch.rand(tokens.shape) < 0.2
        logits = model(tokens.masked_fill(hidden, VOCABULARY)).logits
        return F.cross_entropy(logits[hidden], tokens[hidden])

    train, held_out, vocabulary = _passages(pretrained.BERT, kind, 24)
    model = pretrained.masked_bert(vocabulary)
    model = pretrained.with_lora(model, ["query", "value"]) if lora else model
    return Task(model, loss, (train[:examples],), (held_out,))


@cache
def _labelled_code():
    sources = (" ".join(data.source(f"{name}/*.py").split()) for name in data.PACKAGES)
    streams = [data.tokenised(pretrained.BERT, code)[:30_000] for code in sources]
    vocabulary, tokens = torch.cat(streams).unique(return_inverse=True)
    rows = [
        F.pad(stream.unfold(0, 16, 16), (0, 1), value=label)
        for label, stream in enumerate(tokens.split([len(stream) for stream in streams]))
    ]
    splits = data.split_rows(torch.cat(rows), 1_000)
    return vocabulary, [(rows[:, :-1], rows[:, -1]) for rows in splits]


def name_package(examples):
    """A new head on BERT: which package of the standard library is this code from?"""
    vocabulary, splits = _labelled_code()
    return classify(pretrained.BertClassifier(vocabulary, len(data.PACKAGES)), splits, examples)
