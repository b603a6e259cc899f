"""Runs that are not one steady fit: the data or the weights change, or the loss misleads."""

from itertools import chain, islice

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.quality import data, networks, tasks

CHANGE = 0.6  # the part of the run before the data changes, or the body is unfrozen


def changing(task, change):
    """`change` gives another task's batch for one of this task's. Only that task is scored."""

    def stream(batches, steps):
        return chain(islice(batches, round(CHANGE * steps)), (change(*b) for b in batches))

    return task._replace(stream=stream, held_out=change(*task.held_out))


def shuffled_pixels():
    order = torch.randperm(196, generator=torch.Generator().manual_seed(0))
    task = tasks.classify(networks.mlp(196, 128, 128, 10), data.fashion())
    return changing(task, lambda x, y: (x.flatten(1)[:, order], y))


def turned_pictures():
    task = tasks.classify(networks.plain_cnn(), data.cifar())
    return changing(task, lambda x, y: (-x.mT, (y + 3) % 10))


def unfreezing(task, head):
    def stream(batches, steps):
        task.model.requires_grad_(False).get_submodule(head).requires_grad_(True)
        yield from islice(batches, round(CHANGE * steps))
        task.model.requires_grad_(True)
        yield from batches

    return task._replace(stream=stream)


def _fitted(model, x, y):
    """Scored on its own training data, which must stay fitted."""
    return tasks.classify(model, [(x[:200], y[:200])] * 2)


def fitted_digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return _fitted(networks.mlp(64, 48, 48, 10), x.float() / 16, y)


def fitted_pictures():
    return _fitted(networks.pooled_cnn(), *data.fashion()[0])


def product(factors, activation):
    """Nothing linear predicts a product of inputs, so the loss starts on a plateau."""
    x = torch.randn(6_000, 8, generator=torch.Generator().manual_seed(0))
    splits = data.split_rows(torch.column_stack([x, x[:, :factors].tanh().prod(1)]), 2_000)
    model = networks.mlp(8, *[64] * (factors - 1), 1, activation=activation)
    return tasks.regress(model, *(rows.split(8, 1) for rows in splits))


class WithCategory(nn.Module):
    """Most weights are in a table with torch's default N(0, 1), and few rows are ever used."""

    def __init__(self, *widths):
        super().__init__()
        self.table, self.layers = nn.Embedding(20_000, 8), networks.mlp(widths[0] + 8, *widths[1:])

    def forward(self, x):
        x = x.flatten(1)
        return self.layers(torch.cat([x, self.table((x.sum(1) * 10).long() % 50)], 1))


def gan(generator, critic):
    """Scored by the Fréchet distance between real and made pictures, at 7 x 7."""

    def made(count):
        return generator(torch.randn(count, 32)).sigmoid().view(-1, 1, 14, 14)

    def critic_loss(_, real):
        return (F.softplus(-critic(real)) + F.softplus(critic(made(len(real)).detach()))).mean()

    def generator_loss(_, real):
        return F.softplus(-critic(made(len(real)))).mean()

    def distance(_, real):
        a, b = (F.avg_pool2d(x, 2).flatten(1).double().T for x in (real, made(len(real))))
        shared = torch.linalg.eigvals((a.cov() @ b.cov()).nan_to_num()).abs().sqrt().sum()
        return (a.mean(1) - b.mean(1)).square().sum() + (a.cov() + b.cov()).trace() - 2 * shared

    splits = ((x,) for x, _ in data.fashion())
    players = (critic, critic_loss), (generator, generator_loss)
    return tasks.Task(nn.ModuleList([generator, critic]), distance, *splits, players=players)


def mlp_gan():
    critic = networks.mlp(196, 128, 128, 1, activation=lambda: nn.LeakyReLU(0.2))
    return gan(networks.mlp(32, 128, 128, 196), critic)


def conv_gan():
    generator = nn.Sequential(
        *(nn.Linear(32, 16 * 49), nn.Unflatten(1, (16, 7, 7)), nn.BatchNorm2d(16), nn.ReLU()),
        *(networks.conv_norm(16, 16), nn.ConvTranspose2d(16, 1, 4, 2, 1)),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(16, 32, 3, 2), nn.LeakyReLU(0.2)),
        networks.mlp(288, 1),
    )
    return gan(generator, critic)
