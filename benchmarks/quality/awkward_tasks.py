"""Runs that are not one steady fit: the data or the weights change, or the loss misleads."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from adlr.lab.randomness import CPU
from adlr.lab.tasks.objective import Convention, Objective
from benchmarks.quality import data, networks, tasks


def _count_step(model):
    model.steps = getattr(model, "steps", 0) + 1
    return model.steps


def in_two_stages(task, first_steps, batch_for):
    """`batch_for` gets the model and a training batch, and whether the first stage is over."""

    def loss(model, batch):
        *inputs, labels = batch_for(model, batch, _count_step(model) > first_steps)
        return F.cross_entropy(getattr(outputs := model(*inputs), "logits", outputs), labels)

    def metrics(model, batches):
        return Objective(task, Convention(class_axis=1), CPU).score(model, batches)

    return replace(task, batch_loss=loss, metrics=metrics)


def changing(task, first_steps, change):
    """`change` gives another task's batch for one of this task's. Only that task is scored."""
    task = replace(task, test=change(*task.test))
    return in_two_stages(
        task, first_steps, lambda _, batch, late: change(*batch) if late else batch
    )


def shuffled_pixels(first_steps):
    order = torch.randperm(196, generator=torch.Generator().manual_seed(0))
    task = tasks.classify(partial(networks.mlp, 196, 128, 128, 10), data.fashion())
    return changing(task, first_steps, lambda x, y: (x.flatten(1)[:, order], y))


def turned_pictures(first_steps):
    task = tasks.classify(networks.plain_cnn, data.cifar())
    return changing(task, first_steps, lambda x, y: (-x.mT, (y + 3) % 10))


def with_a_corrupt_target(task, step):
    """A regression on standardised targets, of which one, at this step, holds a code for a gap."""
    mean, spread = task.train[1].mean(), task.train[1].std()

    def error(model, x, y):
        return F.mse_loss(model(x), (y - mean) / spread)

    def loss(model, batch):
        x, y = batch
        corrupt = _count_step(model) == step
        return error(model, x, y.index_fill(0, torch.tensor(0), 1e8) if corrupt else y)

    def metrics(model, batches):
        return {"loss": error(model, *map(torch.cat, zip(*batches, strict=True)))}

    return replace(task, loss=None, batch_loss=loss, metrics=metrics)


def unfreezing(task, head, first_steps):
    def batch_for(model, batch, late):
        model.requires_grad_(late).get_submodule(head).requires_grad_(True)
        return batch

    return in_two_stages(task, first_steps, batch_for)


def _fitted(model, x, y):
    """Scored on its own training data, which must stay fitted."""
    return tasks.classify(model, [(x[:200], y[:200])] * 2)


def fitted_digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return _fitted(partial(networks.mlp, 64, 48, 48, 10), x.float() / 16, y)


def fitted_pictures():
    return _fitted(networks.pooled_cnn, *data.fashion()[0])


def product(factors, activation):
    """Nothing linear predicts a product of inputs, so the loss starts on a plateau."""
    x = torch.randn(6_000, 8, generator=torch.Generator().manual_seed(0))
    splits = data.split_rows(torch.column_stack([x, x[:, :factors].tanh().prod(1)]), 2_000)
    model = partial(networks.mlp, 8, *[64] * (factors - 1), 1, activation=activation)
    return tasks.regress(model, *(rows.split(8, 1) for rows in splits))


class WithCategory(nn.Module):
    """Most weights are in a table with torch's default N(0, 1), and few rows are ever used."""

    def __init__(self, *widths):
        super().__init__()
        self.table, self.layers = nn.Embedding(20_000, 8), networks.mlp(widths[0] + 8, *widths[1:])

    def forward(self, x):
        x = x.flatten(1)
        return self.layers(torch.cat([x, self.table((x.sum(1) * 10).long() % 50)], 1))


def gan(players):
    """Scored by the Fréchet distance between real and made pictures, at 7 x 7."""

    def made(model, count):
        return model.generator(torch.randn(count, 32)).sigmoid().view(-1, 1, 14, 14)

    def critic_loss(model, real):
        fake = made(model, len(real)).detach()
        return (F.softplus(-model.critic(real)) + F.softplus(model.critic(fake))).mean()

    def generator_loss(model, real):
        return F.softplus(-model.critic(made(model, len(real)))).mean()

    def distance(model, real):
        a, b = (F.avg_pool2d(x, 2).flatten(1).double().T for x in (real, made(model, len(real))))
        shared = torch.linalg.eigvals((a.cov() @ b.cov()).nan_to_num()).abs().sqrt().sum()
        return (a.mean(1) - b.mean(1)).square().sum() + (a.cov() + b.cov()).trace() - 2 * shared

    task = tasks.by_loss(players, distance, *(x for x, _ in data.fashion()))
    return replace(task, batch_loss={"critic": critic_loss, "generator": generator_loss})


def mlp_gan():
    critic = networks.mlp(196, 128, 128, 1, activation=lambda: nn.LeakyReLU(0.2))
    return nn.ModuleDict({"generator": networks.mlp(32, 128, 128, 196), "critic": critic})


def deep_mlp_gan():
    mlp = partial(networks.mlp, activation=lambda: nn.LeakyReLU(0.2))
    players = {"generator": mlp(32, 64, 128, 128, 196), "critic": mlp(196, 128, 128, 64, 1)}
    return nn.ModuleDict(players)


def normed_mlp_gan():
    """Batch norm in the generator alone, as most tutorials have it."""
    leaky = partial(nn.LeakyReLU, 0.2)
    blocks = [(nn.Linear(n, 2 * n), nn.BatchNorm1d(2 * n), leaky()) for n in (64, 128)]
    generator = nn.Sequential(
        nn.Linear(32, 64), leaky(), *blocks[0], *blocks[1], nn.Linear(256, 196)
    )
    critic = networks.mlp(196, 256, 128, 1, activation=leaky)
    return nn.ModuleDict({"generator": generator, "critic": critic})


def wide_mlp_gan():
    """Half a million weights."""
    generator = networks.mlp(32, 128, 256, 512, 196)
    critic = networks.mlp(196, 512, 256, 128, 1, activation=lambda: nn.LeakyReLU(0.2))
    return nn.ModuleDict({"generator": generator, "critic": critic})


def plain_conv_gan():
    """No norm anywhere."""
    players = conv_gan()
    generator = players["generator"]
    generator[2], generator[4] = nn.Identity(), nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1), nn.ReLU())
    return players


def conv_gan():
    generator = nn.Sequential(
        *(nn.Linear(32, 16 * 49), nn.Unflatten(1, (16, 7, 7)), nn.BatchNorm2d(16), nn.ReLU()),
        *(networks.conv_norm(16, 16), nn.ConvTranspose2d(16, 1, 4, 2, 1)),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(16, 32, 3, 2), nn.LeakyReLU(0.2)),
        networks.mlp(288, 1),
    )
    return nn.ModuleDict({"generator": generator, "critic": critic})
