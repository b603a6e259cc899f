"""The grid search that tunes a rival."""


def best_rate(loss_at, first):
    """The best of the rates `first * 2**k`, with a worse one tried on either side of it."""
    losses = {0: loss_at(first)}
    for stride in (2, 1):
        while True:
            best = min(losses, key=lambda k: (losses[k], k))
            untried = {best - stride, best + stride} - losses.keys()
            if not untried:
                break
            losses |= {k: loss_at(first * 2**k) for k in sorted(untried)}
    return first * 2**best
