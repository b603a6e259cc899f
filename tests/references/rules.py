"""Each twin takes a list of arrays, and `step` changes them in place from a list of gradients."""

import numpy as np


def joined(arrays):
    return np.concatenate([array.ravel() for array in arrays])


class Paper:
    def __init__(self, weights, lr, momentum, weight_decay, gammas=(1e-2, 1e-3, 1e-2), raw=False):
        self.weights, self.momentum, self.weight_decay = weights, momentum, weight_decay
        self.first = self.rate = lr
        self.gammas, self.raw = gammas, raw
        self.velocities = [0 * w for w in weights]
        self.history, self.resets = [], 0

    def agreement(self, back):
        if len(self.history) < back + 2:
            return 0.0
        newer, older = self.history[-1 - back], self.history[-2 - back]
        return newer @ older / (1 if self.raw else np.linalg.norm(newer) * np.linalg.norm(older))

    def step(self, grads):
        grads = [g + self.weight_decay * w for g, w in zip(grads, self.weights, strict=True)]
        for w, v, g in zip(self.weights, self.velocities, grads, strict=True):
            v[...] = self.momentum * v + g
            w -= self.rate * v
        self.history.append(joined(grads))
        self.rate += self.gammas[0] * self.agreement(0) + self.gammas[1] * self.agreement(1)
        if self.rate < 0:
            self.rate = self.first * self.gammas[2]
            self.resets += 1


def rescaled(x):
    if x.min() == x.max():
        return 0 * x
    ends = (0, 1) if x.min() >= 0 else (-1, 0) if x.max() <= 0 else (-1, 1)
    return np.interp(x, (x.min(), x.max()), ends)


class Caffe:
    def __init__(self, weights, lr, momentum, weight_decay):
        self.weights, self.momentum, self.weight_decay = weights, momentum, weight_decay
        self.first = self.rate = lr
        self.rates = [lr] * len(weights)
        self.velocities = [[0 * w] for w in weights]
        self.fallbacks = 0

    def step(self, grads):
        for k, (w, past) in enumerate(zip(self.weights, self.velocities, strict=True)):
            g = grads[k] + self.weight_decay * w
            if len(past) >= 5:
                self.rates[k] += 1e-3 * np.mean(rescaled(g) * rescaled(past[-1])) / 2
                self.rates[k] += 1e-4 * np.mean(rescaled(past[-1]) * rescaled(past[-2])) / 2
            past.append(self.momentum * past[-1] + self.rate * g)
            w -= past[-1]
        self.rate = np.mean(self.rates)
        if self.rate <= 0:
            self.rate = 0.01 * self.first
            self.fallbacks += 1
