"""Search each grid on one seed, then run the winner on others."""

import math
from functools import partial

import torch

from benchmarks.quality import results
from benchmarks.quality.contenders import CONTENDERS, resolve
from benchmarks.quality.search import best_rate
from benchmarks.quality.training import held_out_score, train
from benchmarks.quality.workloads import WORKLOADS

SEARCH_SEED = 0


class Protocol:
    """Runs only what the stored results lack."""

    def __init__(self, seeds=3):
        self.known, self.seeds = results.read(), range(1, seeds + 1)

    def score(self, workload, optimizer, rate, seed=SEARCH_SEED):
        job, contender = WORKLOADS[workload], CONTENDERS[optimizer]
        steps = round(job.steps * contender.length)
        run = partial(train, job, partial(contender.build, rate), seed, steps, contender.loss_scale)
        with contender.patch():
            return results.cached(self.known, (workload, optimizer, rate, seed), run)

    def untrained(self, workload, seed=SEARCH_SEED):
        def evaluate():
            torch.manual_seed(seed)
            return held_out_score(WORKLOADS[workload], WORKLOADS[workload].task())

        return results.cached(self.known, (workload, "untrained", 0.0, seed), evaluate)

    def rate(self, workload, optimizer):
        job, contender = WORKLOADS[workload], CONTENDERS[optimizer]
        if not contender.tuned:
            return contender.rate

        def badness(rate):
            loss, accuracy = self.score(workload, optimizer, rate)
            return (-accuracy, loss) if job.goal == "accuracy" else loss

        first = contender.rate / (16 if job.pretrained else 1) / (2 if job.real_size else 1)
        if optimizer == "sgd":  # from too high, its search can settle on a dead network
            first /= 2 ** max(0, round(math.log2(self.untrained(workload).loss / 4)))
        return best_rate(badness, first)

    def scores(self, workload, optimizer):
        optimizer = resolve(optimizer, workload)
        rate = self.rate(workload, optimizer)
        return [self.score(workload, optimizer, rate, seed) for seed in self.seeds]
