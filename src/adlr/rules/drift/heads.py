"""The layers that give a regression's outputs, which alone need grow toward large targets.

Hidden layers that grew with them would saturate, and a policy beside a value network would
collapse. A head follows the part that it is in until it proves far, so a wrong guess costs little.
"""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from adlr.rules.drift.survey import ADAPTERS, FRESH, PARTS, TRAINED
from adlr.tensors.scalars import ratio
from adlr.tensors.shards import whole

CORNER = (256, 64)  # of a gradient: plenty to tell
AGREEING = 0.9  # a hidden layer's outputs are pushed either way
CANCELLING = 0.01  # a softmax's pushes cancel, but for rounding
MOST = 3  # parts for the heads of one leader: any further heads share the last
FIRST = len(PARTS)  # the index of the first such part
LEADERS = {
    f"{PARTS[leader]} head {number + 1}": PARTS[leader]
    for leader in (FRESH, TRAINED, ADAPTERS)
    for number in range(MOST)
}


class Outputs(NamedTuple):
    """Of one parameter."""

    number: int
    of_a_weight: bool  # or else of a vector, such as a bias
    pushed_one_way: bool
    cancelling: bool  # as under a softmax, or for all that is known


def examine(param: Tensor, grad: Tensor | None) -> Outputs:
    number = param.shape[0] if param.ndim else 0
    one_way, cancelling = number == 1, number > 1
    if number > 1 and grad is not None and not (grad.is_sparse or grad.is_meta):
        columns = whole(grad).reshape(len(grad), -1)[:, : CORNER[1]].float()
        one_way = _share_left(columns[: CORNER[0]]) > AGREEING
        cancelling = _share_left(columns) < CANCELLING
    return Outputs(number, param.ndim > 1, one_way, cancelling)


def _share_left(pushes: Tensor) -> float:
    """Of their absolute values, in the sums over the outputs."""
    return float(ratio(pushes.sum(0).abs().sum(), pushes.abs().sum()))


def find(everyone: list[Outputs]) -> list[int]:
    """The places of the weights whose outputs are all pushed one way, as are those of a bias.

    Groups may list a weight far from its bias, so each bias vouches for the last that fits it.
    """
    biases = Counter(o.number for o in everyone if o.pushed_one_way and not o.of_a_weight)
    weights = [(place, o) for place, o in enumerate(everyone) if o.of_a_weight]
    heads = []
    for place, outputs in reversed(weights):
        last_row = outputs.number == 1 and place == weights[-1][0]  # a reward model has no bias
        if outputs.pushed_one_way and (biases[outputs.number] > 0 or last_row):
            biases[outputs.number] -= 1
            heads.append(place)
    return heads


def split_off(parts: list[str], candidates: list[int]) -> list[str]:
    """Gives each head a part of its own, unless that would leave it nothing to follow."""
    parts, leading = list(parts), {p for place, p in enumerate(parts) if place not in candidates}
    for place in candidates:
        theirs = [head for head, leader in LEADERS.items() if leader == parts[place]]
        if theirs and parts[place] in leading:
            parts[place] = next((head for head in theirs if head not in parts), theirs[-1])
    return parts
