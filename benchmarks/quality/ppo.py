"""PPO on the cart and pole (Barto, Sutton and Anderson). One optimizer trains both networks."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from adlr.lab.task import Task
from benchmarks.quality import networks

CARTS, HORIZON, EPOCHS, MINIBATCHES, LONGEST, EPISODES = 16, 32, 4, 4, 500, 64
DISCOUNT, TRACE, CLIP = 0.99, 0.95, 0.2


class Carts:
    def __init__(self, count, pole):
        self.pole, self.state, self.age = pole, torch.zeros(count, 4), torch.zeros(count)
        self._reset(torch.ones(count, dtype=torch.bool))

    def _reset(self, which):
        self.state = torch.where(
            which[:, None], 0.1 * torch.rand_like(self.state) - 0.05, self.state
        )
        self.age = self.age * ~which

    def push(self, right):
        """Moves on by 20 ms, and says which episodes have ended. Those start again."""
        _, speed, angle, spin = self.state.T
        force = (torch.where(right > 0, 10, -10) + 0.1 * self.pole * spin**2 * angle.sin()) / 1.1
        torque = 9.8 * angle.sin() - force * angle.cos()
        turning = torque / (self.pole * (4 / 3 - angle.cos() ** 2 / 11))
        speeding = force - self.pole * turning * angle.cos() / 11
        self.state = self.state + 0.02 * torch.stack([speed, speeding, spin, turning], 1)
        self.age += 1
        fallen = (self.state[:, ::2].abs() > torch.tensor([2.4, 0.2095])).any(1)
        self._reset(ended := fallen | (self.age >= LONGEST))
        return ended


def _choice(model, states):
    return Categorical(logits=model["policy"](states).nan_to_num(), validate_args=False)


@torch.no_grad()
def _experience(model, carts, reward):
    rows = []
    for _ in range(HORIZON):
        states, choice = carts.state, _choice(model, carts.state)
        actions = choice.sample()
        rows.append((states, actions, choice.log_prob(actions), ~carts.push(actions)))
    states, actions, log_odds, alive = map(torch.stack, zip(*rows, strict=True))
    values = model["value"](torch.cat([*states, carts.state])).view(-1, CARTS)
    gains = torch.zeros(HORIZON + 1, CARTS)
    for t in reversed(range(HORIZON)):
        ahead = values[t + 1] + TRACE * gains[t + 1]
        gains[t] = reward - values[t] + DISCOUNT * alive[t] * ahead
    columns = states, actions, log_odds, gains[:-1], (gains + values)[:-1]
    return [column.flatten(0, 1) for column in columns]


def _loss(model, states, actions, log_odds, gains, returns):
    choice, gains = _choice(model, states), (gains - gains.mean()) / (gains.std() + 1e-8)
    odds = (choice.log_prob(actions) - log_odds).exp()
    surrogate = torch.minimum(odds * gains, odds.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
    error = F.mse_loss(model["value"](states)[:, 0], returns)
    return error / 4 - surrogate - 0.01 * choice.entropy().mean()


def _networks(width, orthogonal):
    heads = {"policy": 2, "value": 1}
    model = nn.ModuleDict(
        {name: networks.mlp(4, width, width, n, activation=nn.Tanh) for name, n in heads.items()}
    )
    for name, gain in (("policy", 0.01), ("value", 1.0)) * orthogonal:
        for layer, scale in zip(model[name][1::2], (2**0.5, 2**0.5, gain), strict=True):
            nn.init.orthogonal_(layer.weight, scale)
            nn.init.zeros_(layer.bias)
    return model


def balance(width, pole, orthogonal, reward=1):
    """The loss is 500 over the mean return, and the accuracy that return as a share of 500."""

    def play(model):
        carts = Carts(CARTS, pole)
        while True:
            columns = _experience(model, carts, reward)
            for _ in range(EPOCHS):
                for rows in torch.randperm(CARTS * HORIZON).chunk(MINIBATCHES):
                    yield [column[rows] for column in columns]

    def loss(model, _):  # its batches come from its own play
        return _loss(model, *next(vars(model).setdefault("play", play(model))))

    def metrics(model, _):
        carts = Carts(EPISODES, pole)
        ends = [carts.push(_choice(model, carts.state).sample()) for _ in range(LONGEST)]
        mean_return = (torch.stack(ends).float().argmax(0) + 1.0).mean()
        return {"loss": LONGEST / mean_return, "accuracy": mean_return / LONGEST}

    unused = torch.arange(4).chunk(2)
    return Task(lambda: _networks(width, orthogonal), *unused, batch_loss=loss, metrics=metrics)
