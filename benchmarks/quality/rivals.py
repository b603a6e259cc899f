"""The rivals that take more than an import path, as their authors advise."""

import torch
from dog import DoG, PolynomialDecayAverager
from mechanic_pytorch import mechanize

Mechanic = mechanize(torch.optim.AdamW)


class AveragedDoG(DoG):
    def __init__(self, params, **options):
        super().__init__(weights := torch.nn.ParameterList(params), **options)
        self.averager, self.training = PolynomialDecayAverager(weights), True

    def step(self):
        super().step()
        self.averager.step()

    def train(self, training=True):
        if training != self.training:
            for weight, mean in zip(
                self.averager.base_model, self.averager.averaged_model, strict=True
            ):
                weight.data, mean.data = mean.data, weight.data
        self.training = training

    def eval(self):
        self.train(False)
