"""Each function joins the builder of a network to its data and its loss."""

import re
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes

from adlr.lab.task import Task
from benchmarks.quality import data, networks, pretrained

VOCABULARY = 1_000


def classify(model, splits, examples=None):
    train, held_out = splits
    return Task(model, tuple(column[:examples] for column in train), held_out)


def regress(model, train, held_out):
    return Task(model, train, held_out, F.mse_loss)


def under_l1(task):
    return replace(task, loss=F.l1_loss)


def centred(task):
    """With no mean in its inputs or targets, no direction stands out from the gradients' noise."""
    means = [column.mean(0) for column in task.train]
    train, test = (
        tuple(map(torch.sub, split, means, strict=True)) for split in (task.train, task.test)
    )
    return replace(task, train=train, test=test)


def by_loss(model, loss, train, held_out):
    """For a loss of the model and one tensor, which is scored on the held-out rows as one batch."""

    def metrics(model, batches):
        return {"loss": loss(model, torch.cat(list(batches)))}

    return Task(model, train, held_out, batch_loss=loss, metrics=metrics)


def diabetes(hidden=(32, 32), unit=1):
    """Ten measurements to a score from 25 to 346 (Efron, Hastie, Johnstone and Tibshirani)."""
    x, y = (torch.tensor(a).float() for a in load_diabetes(return_X_y=True))
    splits = data.split_rows(torch.column_stack([x / x.std(0), y / unit]), 142)
    return regress(partial(networks.mlp, 10, *hidden, 1), *(rows.split(10, 1) for rows in splits))


def inpaint(hidden=(128, 128)):
    """The lower half of a picture, as raw values from 0 to 255, from its upper half."""
    halves = (pixels.flatten(1).chunk(2, 1) for pixels, _ in data.fashion())
    return regress(partial(networks.mlp, 98, *hidden, 98), *((x, 255 * y) for x, y in halves))


def colour():
    """A 4 x 4 colour picture, as raw values from 0 to 255, from an 8 x 8 grey one."""
    splits = (
        (F.avg_pool2d(x, 2).mean(1), data.raw(F.avg_pool2d(x, 4)).flatten(1))
        for x, _ in data.cifar()
    )
    return regress(partial(networks.mlp, 64, 96, 96, 48, activation=torch.nn.GELU), *splits)


def fit_picture():
    """Colour from position, on a strip of four pictures: a network of sines."""
    strip = torch.cat(list(data.cifar()[0][0][:4]), 2)
    positions = torch.cartesian_prod(torch.linspace(-2, 2, 16), torch.linspace(-8, 8, 64))
    splits = data.split_rows(torch.column_stack([positions, strip.flatten(1).T]), 256)

    class Sine(torch.nn.Module):
        def forward(self, x):
            return (2 * x).sin()

    model = partial(networks.mlp, 2, 48, 48, 3, activation=Sine)
    return regress(model, *(rows.split([2, 3], 1) for rows in splits))


def next_token(model, *splits):
    def loss(logits, tokens):
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    return Task(model, *((rows[:, :-1], rows[:, 1:]) for rows in splits), loss)


def next_character(model, kind, length):
    return next_token(model, *data.windows(data.characters(kind), length + 1, 600))


def autoencode():
    splits = (x for x, _ in data.fashion())
    return by_loss(partial(networks.Vae, 196, 128), lambda model, x: model(x), *splits)


def autoencode_grey():
    splits = (data.raw(x).mean(1) / 255 for x, _ in data.cifar())
    return by_loss(partial(networks.Vae, 256, 96, 96), lambda model, x: model(x), *splits)


def denoise(model, splits):
    def loss(model, x):
        time, noise = torch.rand_like(x[:, :1, :1, :1]), torch.randn_like(x)
        angle = time * torch.pi / 2
        return F.mse_loss(model(angle.cos() * x + angle.sin() * noise, time), noise)

    return by_loss(model, loss, *(x for x, _ in splits))


def factorise():
    """Completes the matrix of 500 pictures by 196 pixels."""
    matrix = data.fashion()[0][0][:500].flatten(1)
    cells = data.split_rows(torch.cartesian_prod(torch.arange(500), torch.arange(196)), 10_000)

    def loss(model, cell):
        return F.mse_loss(model(*cell.T), matrix[*cell.T])

    return by_loss(partial(networks.Factors, 500, 196, 16, 1e-3), loss, *cells)


@cache
def _words(kind):
    _, numbers = np.unique(re.findall("[a-z]+", data.text(kind).lower()), return_inverse=True)
    return data.frequent(torch.tensor(numbers), VOCABULARY)[0]


def sort_glosses(*widths):
    """From a bag of hashed words, in a table as torch initialises it."""

    def model():
        table = torch.nn.EmbeddingBag(data.HASHES, widths[0], padding_idx=0)
        return torch.nn.Sequential(table, networks.mlp(*widths, 26))

    texts, labels = zip(*data.glosses(), strict=True)
    return classify(model, data.split_columns((data.bags(texts, 16), torch.tensor(labels)), 2_000))


def next_word(tied=True):
    model = partial(networks.gpt, 16, 64, 1, tied=tied, tokens=VOCABULARY)
    return next_token(model, *data.windows(_words("code"), 17, 600))


def skip_gram(kind="code", rank=24, deviation=1e-2):
    def loss(model, pair):
        contexts = torch.column_stack([pair[:, 1], torch.randint(VOCABULARY, (len(pair), 4))])
        return F.softplus(model(pair[:, :1], contexts) * torch.tensor([-1, 1, 1, 1, 1])).mean()

    model = partial(networks.Factors, VOCABULARY, VOCABULARY, rank, deviation)
    return by_loss(model, loss, *data.windows(_words(kind), 2, 10_000))


def _passages(name, kind, length):
    tokens, vocabulary = data.frequent(data.tokenised(name, data.text(kind)), VOCABULARY)
    return *data.windows(tokens, length, 300), vocabulary


def tune_pythia(kind, examples=None, lora=False):
    train, held_out, vocabulary = _passages(pretrained.PYTHIA, kind, 25)
    model = partial(pretrained.pythia, vocabulary, lora)
    return next_token(model, train[:examples], held_out)


def tune_bert(kind, examples=None, lora=False):
    def loss(model, tokens):
        hidden = torch.rand(tokens.shape) < 0.2
        logits = model(tokens.masked_fill(hidden, VOCABULARY)).logits
        return F.cross_entropy(logits[hidden], tokens[hidden])

    train, held_out, vocabulary = _passages(pretrained.BERT, kind, 24)
    model = partial(pretrained.masked_bert, vocabulary, lora)
    return by_loss(model, loss, train[:examples], held_out)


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
    return classify(partial(pretrained.BertClassifier, vocabulary, 6), splits, examples)
