"""Every optimizer in the benchmark, and how its rate is chosen."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import NamedTuple

from transformers import get_linear_schedule_with_warmup

import adlr
from adlr.optimizers import BETAS, EPS
from benchmarks.quality import rivals, wrappable
from benchmarks.quality.ablations import WITHOUT
from benchmarks.quality.training import Method
from benchmarks.quality.workloads import WORKLOADS


class Contender(NamedTuple):
    build: Callable[..., Method]
    rate: float  # the one it runs with, or where its grid search begins
    tuned: bool = False
    length: float = 1.0  # of the workload's steps
    loss_scale: float = 1.0
    patch: Callable = nullcontext


def ours_sgd(rate, model, weights, length, decay):
    l2 = decay * rivals.L2_PER_DECAY
    return Method([adlr.AdLR(weights, rate, weight_decay=l2, total_steps=length.declared).step])


def ours_adamw(rate, model, weights, length, decay):
    return Method(
        [adlr.AdLRAdamW(weights, rate, weight_decay=decay, total_steps=length.declared).step]
    )


def ours_in_bfloat16(rate, model, *rest):
    return ours_adamw(rate, model.bfloat16(), *rest)


def ours_muon(rate, model, weights, length, decay):
    return Method(
        [adlr.AdLRMuon(model, rate, weight_decay=decay, total_steps=length.declared).step]
    )


def ours_around(build, rate, model, weights, length, decay):
    return Method([adlr.Adaptive(build(weights, rate, decay), total_steps=length.declared).step])


def open_ended(rate, model, weights, length, decay, average):
    optimizer = adlr.AdLRAdamW(weights, rate, weight_decay=decay, average=average)

    def finish():
        with adlr.averaged(optimizer):
            means = [weight.detach().clone() for weight in weights]
        for weight, mean in zip(weights, means, strict=True):
            weight.data.copy_(mean)

    return Method([optimizer.step], finish, averages=True) if average else Method([optimizer.step])


def scheduled(rate, model, weights, length, decay, warm_up):
    optimizer = adlr.AdLRAdamW(weights, rate, weight_decay=decay)
    schedule = get_linear_schedule_with_warmup(
        optimizer, round(warm_up * length.taken), length.declared
    )
    return Method([optimizer.step, schedule.step])


RIVALS = {
    "adamw": Contender(rivals.adamw, 4e-3, tuned=True),
    "muon": Contender(rivals.muon, 4e-3, tuned=True),
    "sgd": Contender(rivals.sgd, 0.064, tuned=True),
    "schedule-free": Contender(rivals.schedule_free, 8e-3, tuned=True),
    "schedule-free-2.5e-3": Contender(rivals.schedule_free, 2.5e-3),
    "prodigy": Contender(rivals.prodigy, 1e-6),
    "d-adaptation": Contender(rivals.d_adaptation, 1e-6),
    "dog": Contender(rivals.dog, 1e-6),
    "mechanic": Contender(rivals.mechanic, 1e-8),
}
WRAPPABLE = {
    name: Contender(partial(rivals.scheduled, build), first_rate, tuned=True)
    for name, (build, first_rate) in wrappable.OPTIMIZERS.items()
}
ABLATIONS = {
    "adamw-our-betas": Contender(partial(rivals.adamw, betas=BETAS, eps=EPS), 4e-3, tuned=True),
    "adamw-constant": Contender(rivals.constant_adamw, 4e-3, tuned=True),
}
OURS = {
    "adlr-adamw": Contender(ours_adamw, 1e-3),
    "adlr-muon": Contender(ours_muon, 1e-3),
    "adlr-muon-half": Contender(ours_muon, 1e-3, length=0.5),
    "adlr-sgd": Contender(ours_sgd, 1e-3),
    **{
        f"adaptive-{name}": Contender(partial(ours_around, build), 1e-3)
        for name, (build, _) in wrappable.OPTIMIZERS.items()
    },
}
VARIANTS = {
    "adlr-adamw-averaged": Contender(partial(open_ended, average=True), 1e-3),
    "adlr-adamw-no-end": Contender(partial(open_ended, average=False), 1e-3),
    "adlr-adamw-linear": Contender(partial(scheduled, warm_up=0.0), 1e-3),
    "adlr-adamw-warm-linear": Contender(partial(scheduled, warm_up=0.1), 1e-3),
    "adlr-adamw-bfloat16": Contender(ours_in_bfloat16, 1e-3),
    "adlr-adamw-loss-1e-3": Contender(ours_adamw, 1e-3, loss_scale=1e-3),
    "adlr-adamw-loss-1e3": Contender(ours_adamw, 1e-3, loss_scale=1e3),
    **{f"without-{name}": Contender(ours_adamw, 1e-3, patch=p) for name, p in WITHOUT.items()},
}
CONTENDERS = RIVALS | WRAPPABLE | ABLATIONS | OURS | VARIANTS
AUTO = "adlr-auto"  # no runs of its own: it stands for the class that `adlr.auto` chooses


@cache
def resolve(name, workload):
    if name != AUTO:
        return name
    task = WORKLOADS[workload].task()
    (chosen,) = {type(adlr.auto(model)) for model, _ in task.players or [(task.model, None)]}
    return {adlr.AdLRAdamW: "adlr-adamw", adlr.AdLRMuon: "adlr-muon"}[chosen]
