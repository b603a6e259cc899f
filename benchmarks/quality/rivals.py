"""Other optimizers, from their own packages and with the settings that their authors advise.

Each builder takes (rate, model, weights, length, weight decay). For those that tune themselves
the rate is their first estimate, and `lr` stays at 1.
"""

import torch
from dadaptation import DAdaptAdam
from dog import DoG, PolynomialDecayAverager
from mechanic_pytorch import mechanize
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

from adlr.lab.train import WARM_UP
from adlr.tensors.matrices import hidden_matrices
from benchmarks.quality.training import Method

L2_PER_DECAY = 0.01  # a decoupled decay of 0.05 stands for the customary L2 of 5e-4


def warm_up_and_decay(optimizer, length):
    """The warm-up is a part of the steps taken, which favours a rival in a run that stops early."""
    warm = round(WARM_UP * length.taken)

    def factor(done):
        return min((done + 1) / warm, (length.declared - done) / (length.declared - warm))

    return [optimizer.step, LambdaLR(optimizer, factor).step]


def cosine(optimizer, length):
    return [optimizer.step, CosineAnnealingLR(optimizer, length.declared).step]


def scheduled(build, rate, model, weights, length, decay):
    return Method(warm_up_and_decay(build(weights, rate, decay), length))


def sgd(rate, model, weights, length, decay):
    optimizer = torch.optim.SGD(weights, rate, 0.9, weight_decay=decay * L2_PER_DECAY, fused=True)
    return Method(warm_up_and_decay(optimizer, length))


def adamw(rate, model, weights, length, decay, **options):
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True, **options)
    return Method(warm_up_and_decay(optimizer, length))


def constant_adamw(rate, model, weights, length, decay, **options):
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True, **options)
    schedule = LambdaLR(optimizer, lambda t: min(1, (t + 1) / (WARM_UP * length.taken)))
    return Method([optimizer.step, schedule.step])


def muon(rate, model, weights, length, decay):
    """torch's Muon on the hidden matrices, scaled to share its rate with AdamW on the rest."""
    hidden = hidden_matrices(model)
    flat = {weight: weight.detach().flatten(1) for weight in weights if weight in hidden}
    others = [weight for weight in weights if weight not in hidden]

    def pass_gradients():  # torch's Muon takes no convolutions, so it gets views of them
        for weight, view in flat.items():
            view.grad = None if weight.grad is None else weight.grad.flatten(1)

    actions = adamw(rate, model, others, length, decay).after_backward if others else []
    if flat:
        optimizer = torch.optim.Muon(flat.values(), rate, decay, adjust_lr_fn="match_rms_adamw")
        actions += [pass_gradients, *warm_up_and_decay(optimizer, length)]
    return Method(actions)


def schedule_free(rate, model, weights, length, decay):
    warm = round(WARM_UP * length.taken)
    optimizer = AdamWScheduleFree(weights, rate, weight_decay=decay, warmup_steps=warm)
    optimizer.train()
    return Method([optimizer.step], optimizer.eval, averages=True)


def prodigy(rate, model, weights, length, decay):
    return Method(cosine(Prodigy(weights, weight_decay=decay, d0=rate), length))


def d_adaptation(rate, model, weights, length, decay):
    optimizer = DAdaptAdam(weights, weight_decay=decay, decouple=True, d0=rate)
    return Method(warm_up_and_decay(optimizer, length))


def dog(rate, model, weights, length, decay):
    batch_norm = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
    optimizer = DoG(weights, rate * (100 if batch_norm else 1), weight_decay=decay * L2_PER_DECAY)
    averager = PolynomialDecayAverager(torch.nn.ParameterList(weights))

    def finish():
        for weight, mean in zip(weights, averager.averaged_model, strict=True):
            weight.data.copy_(mean)

    return Method([optimizer.step, averager.step], finish, averages=True)


def mechanic(rate, model, weights, length, decay):
    optimizer = mechanize(torch.optim.AdamW, s_init=rate)(weights, lr=1.0, weight_decay=decay)
    return Method(warm_up_and_decay(optimizer, length))
