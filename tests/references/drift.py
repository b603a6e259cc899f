"""The drift rule, as docs/rules.md states it."""

import numpy as np

from references.directions import Sgd


class Drift:
    def __init__(self, weights, directions, weight_decay, total_steps, stride):
        self.weights, self.directions, self.decay = weights, directions, weight_decay
        self.total, self.stride = total_steps, stride
        self.t = self.last = self.measured = 0
        self.rate = self.n = self.q = self.power = self.age = self.highest = 0.0

    def sample(self, arrays):
        """Each sampled entry, repeated as often as it counts. The arrays have 1 or 2 axes."""
        parts = [
            a.ravel()
            if a.ndim == 1
            else a[:, :: self.stride].ravel().repeat(min(self.stride, a.shape[1]))
            for a in arrays
        ]
        return np.concatenate(parts)

    def step(self, grads):
        self.t += 1
        coupled = isinstance(self.directions[0], Sgd)
        if coupled:
            grads = [g + self.decay * w for g, w in zip(grads, self.weights, strict=True)]
        moves, scaled = zip(
            *(d.step(g) for d, g in zip(self.directions, grads, strict=True)), strict=True
        )
        f = min(1, (self.total + 1 - self.t) / (0.75 * self.total)) if self.total else 1
        if self.t % min(17, 1 + self.t // 25) == 0:
            self.adapt(*map(self.sample, (self.weights, grads, scaled)), f)
        self.rate = f * min(self.wanted, self.ceiling)
        for w, move in zip(self.weights, moves, strict=True):
            w -= self.rate * (move if coupled else move + self.decay * w)

    def adapt(self, w, g, pg, f):
        k, self.last = self.t - self.last, self.t
        self.measured += 1
        length = self.total or max(1000, 10 * self.t)
        typical = np.exp(np.log(np.abs(w[w != 0])).mean())
        if self.t == 1:
            self.anchor, self.size = w, max(typical, 0.01)
            self.wanted = 2e-3 * self.size / np.sqrt(np.mean(pg**2))

        a = max(1 / self.measured, 0.15)
        self.n = (1 - a) * self.n + a * 2 * g @ (self.anchor - w)
        self.q = (1 - a) * self.q + a * self.rate * (g @ pg)
        self.power = (1 - a) * self.power + a * np.mean(pg**2)
        signal = self.n / self.q if self.q else 0
        self.anchor = (self.t * self.anchor + 3 * k * w) / (self.t + 3 * k)
        if signal > 0:
            self.size = max(self.size, typical)
        prior = 4.5 * self.size / np.sqrt(self.power) / length**0.4
        self.ceiling = (0.7 if isinstance(self.directions[0], Sgd) else 1.5) * prior

        h = self.wanted / prior
        slack = min(0.04 + h, 0.3 - 0.25 * np.log(h))
        room = max(-1, (signal + slack) / np.sqrt(max(slack, 0.04)))
        self.age += k if room < 0 else 0.15 * k
        patience = np.clip(length / 40, 20, 150)
        gain = 0.25 * (patience / (patience + self.age)) ** 3
        limit = np.clip(60 / length, 0.05, 0.3) / (1 + 2 * h)
        grown = self.wanted * np.exp(k * f * np.clip(gain * room, -limit, limit))
        self.highest = max(self.highest, min(self.wanted, self.ceiling))
        grown = max(grown, min(0.3 * self.highest, self.wanted))
        excess = max(0, self.wanted - self.ceiling)
        self.wanted = min(grown, self.ceiling + excess * max(0, 1 - k * gain))
