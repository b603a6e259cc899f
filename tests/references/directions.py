"""Directions for one array. `step` gives the move per unit of rate, at a share of the momentum."""

import numpy as np

from adlr.directions.orthogonal import QUINTICS


class Sgd:
    def __init__(self, momentum=0.9):
        self.momentum, self.velocity = momentum, 0

    def step(self, g, share):
        self.velocity = self.momentum * self.velocity + g
        return self.velocity

    def forget(self, share):
        self.velocity *= share


class Adam:
    def __init__(self):
        self.t = self.mean = self.square = 0

    def step(self, g, share):
        self.t, beta = self.t + 1, 0.85 * share
        self.mean = beta * self.mean + (1 - beta) * g
        self.square = 0.99 * self.square + 0.01 * g**2
        scale = np.sqrt(self.square / (1 - 0.99**self.t)) + 1e-12
        return self.mean / (1 - beta**self.t) / scale

    def forget(self, share):
        self.t, self.mean, self.square = 0, share * self.mean, share**2 * self.square


class Muon:
    def __init__(self):
        self.mean = 0

    def step(self, g, share):
        beta = 0.85 * share
        self.mean = beta * self.mean + (1 - beta) * g
        matrix = ((1 - beta) * g + beta * self.mean).reshape(len(g), -1)
        # The iteration acts on the singular values alone, which gives an independent route.
        left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for a, b, c in QUINTICS:
            values = a * values + b * values**3 + c * values**5
        move = 0.2 * np.sqrt(max(matrix.shape)) * (left * values) @ right
        return move.reshape(g.shape)

    def forget(self, share):
        self.mean *= share
