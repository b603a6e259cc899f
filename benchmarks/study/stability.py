"""The paper's rule on a noisy quadratic: `python -m benchmarks.study.stability`.

The curvature and the noise are 1, so a rate stands for rate x curvature, and so does a γ.
docs/paper.md has the derivation.
"""

import numpy as np
import pandas as pd
import torch
from scipy import linalg, optimize

import adlr

GAMMA_RATIO = 0.1  # γ2 over γ1, as in the paper


def resting_rate(momentum):
    """Where successive gradients are uncorrelated. Below a momentum of 1/2 there is none."""
    return max(0.0, (1 + momentum) * (2 * momentum - 1) / momentum)


def _dynamics(rate, momentum):
    """The next (weight, velocity, gradient), as a matrix on the last and a column on the noise."""
    matrix = np.array([[1 - rate, -rate * momentum, 0], [1, momentum, 0], [1, 0, 0]])
    return matrix, np.array([-rate, 1, 1])


def next_moments(state, momentum, gamma):
    """One step in the limit of many dimensions: the covariance, the rate and the last cosine."""
    covariance, (rate, last) = state[:9].reshape(3, 3), state[9:]
    cosine = covariance[0, 2] / np.sqrt((covariance[0, 0] + 1) * covariance[2, 2])
    matrix, noise = _dynamics(rate, momentum)
    moved = matrix @ covariance @ matrix.T + np.outer(noise, noise)
    return np.r_[moved.ravel(), rate + gamma * (cosine + GAMMA_RATIO * last), cosine]


def critical_gamma(momentum):
    """The γ1 at which a small disturbance of the resting state stops fading."""
    matrix, noise = _dynamics(rate := resting_rate(momentum), momentum)
    rest = np.r_[linalg.solve_discrete_lyapunov(matrix, np.outer(noise, noise)).ravel(), rate, 0]

    def growth(gamma):
        jacobian = optimize.approx_fprime(rest, next_moments, 1e-7, momentum, gamma)
        return np.abs(linalg.eigvals(jacobian)).max() - 1

    gammas = np.geomspace(0.05, 50, 100)
    unstable = next(index for index, gamma in enumerate(gammas) if growth(gamma) > 0)
    return optimize.brentq(growth, *gammas[unstable - 1 : unstable + 1])


def simulate(momentum, gamma, steps=3_000, dimensions=20_000):
    """The rates that adlr's own optimizer takes in the last third of a run."""
    random = torch.Generator().manual_seed(0)
    weights, rates = torch.zeros(dimensions), []
    gammas = {"gamma1": gamma, "gamma2": GAMMA_RATIO * gamma}
    start = 0.9 * resting_rate(momentum) or 0.5
    optimizer = adlr.AdLR([weights], start, momentum, rule="paper", **gammas)
    for step in range(steps):
        adlr.set_adapting(optimizer, step >= 100)  # the weights settle first
        weights.grad = weights + torch.randn(dimensions, generator=random)
        optimizer.step()
        rates.append(adlr.current_lr(optimizer))
    diverged = adlr.diagnostics(optimizer)["skipped"] > 0
    return np.array([np.nan] if diverged else rates[-steps // 3 :])


def row(momentum):
    numbers = {
        "momentum": momentum,
        "resting rate, derived": resting_rate(momentum),
        "simulated": simulate(momentum, 0.05).mean(),
    }
    if resting_rate(momentum):
        numbers["critical γ1, derived"] = critical = critical_gamma(momentum)
        for part in (0.9, 1.1):
            swing = simulate(momentum, part * critical).std()
            numbers[f"rate's deviation at {part} of it"] = (
                "diverges" if np.isnan(swing) else f"{swing:.3f}"
            )
    return numbers


if __name__ == "__main__":
    table = pd.DataFrame(map(row, (0.4, 0.6, 0.75, 0.9, 0.95)))
    print(table.to_markdown(index=False, floatfmt=".3g"))
