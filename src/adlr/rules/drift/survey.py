"""What the weights are, read from the weights themselves: trained, adapters, tables or fresh."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from adlr.tensors.buckets import CHUNK, GPU_CHUNK, wide
from adlr.tensors.hardware import without_autocast
from adlr.tensors.matrices import MOST_ROWS, is_matrix, looks_stacked
from adlr.tensors.shards import placement, whole

PARTS = ("fresh", "trained", "adapters", "tables")
FRESH, TRAINED, ADAPTERS, TABLES = range(4)

CORNER = (256, 4_096)  # of a matrix: plenty to show structure, at a cost that is bounded
SIGNIFICANT = 12  # standard deviations; independent draws stay under 4 in each of three tests
ADAPTER_ASPECT, ADAPTER_RANK, ADAPTER_COUNT = 4, 256, 4
FEWEST_GAINS = 16  # so many weights are all positive by design, and not by chance
DEFAULT_SIZE = 1 / math.e  # of torch's initial weights, over the root of the fan-in
BLANK = 0.1  # of that: weights this small say nothing of how far they must go
REPEATS = 12**2  # ALBERT's 12 uses of one block change alike, so they add up before squaring
PROJECTIONS = 4  # square matrices in a block's attention
TABLE_ROWS, TABLE_COLUMNS = 256, 4  # an embedding table has more of both: characters make none
TABLE_SIZE = 0.4  # and weights larger than this; those of a standard normal have 0.53

type Shape = tuple[int, ...]


class Facts(NamedTuple):
    """What is known of one parameter. Ranks exchange these, and never the weights."""

    shape: Shape  # of one matrix, if it is a stack of them
    weights: int
    matrix: bool
    log_sum: float  # over the nonzero weights of its corner,
    nonzero: int  # which are this many
    structured: bool
    irregular: bool  # the same, with outliers counted too
    part: int | None
    orthogonal: bool = False  # whether its steps are, as Muon's

    @property
    def width(self) -> int:
        return min(self.shape[:2])

    @property
    def size(self) -> float:
        """The geometric mean of the weights that are not 0."""
        return math.exp(self.log_sum / self.nonzero) if self.nonzero else 0.0


class Extent(NamedTuple):
    """The scales of one part."""

    weights: int
    matrices: int
    size: float  # of a typical weight
    span: float  # grows with width and depth, as the effect of a step on the outputs does
    rank_span: float  # the same for steps that are spread over ranks, as adapters' and Muon's are
    blank: bool  # whether the size is a mere guess
    repeated: bool  # whether the matrices are taken for one block that acts many times
    orthogonal: bool  # whether enough matrices take orthogonal steps for those to set the rate


def examine(
    members: Mapping[Tensor, int | None], orthogonal: Container[Tensor] = ()
) -> list[Facts]:
    """The facts of each parameter, given the part that it has, if any."""
    facts = {}
    for params in _alike(list(members)):
        first, matrix = params[0], is_matrix(params[0])
        shape = tuple(first.shape[1:] if looks_stacked(first) else first.shape)
        corners = torch.stack([_corner(param) for param in params]).to(wide(first.dtype))
        if not matrix and corners.shape[1] >= FEWEST_GAINS:  # a norm's gains count as offsets
            for vector, least in zip(corners, corners.amin(1).tolist(), strict=True):
                if least > 0:
                    vector.sub_(vector.median())
        logs = corners.abs().log_().nan_to_num_(0.0, 0.0, 0.0).flatten(1).sum(1)
        nonzero = corners.flatten(1).ne(0).sum(1, dtype=logs.dtype)
        new = matrix and any(members[param] is None for param in params)
        with without_autocast(first.device):
            scores = structure(corners) if new else [torch.zeros_like(logs)] * 2
        numbers = torch.stack([logs, nonzero, *scores], 1).tolist()
        for param, (log_sum, count, *distances) in zip(params, numbers, strict=True):
            structured, irregular = (members[param] is None and d > SIGNIFICANT for d in distances)
            found = shape, param.numel(), matrix, log_sum, int(count), structured, irregular
            facts[param] = Facts(*found, members[param], param in orthogonal)
    return [facts[param] for param in members]


def _alike(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Lists that can be examined at once."""
    kinds: dict[object, list[Tensor]] = {}
    for param in params:
        kinds.setdefault((param.shape, param.dtype, param.device), []).append(param)
    for alike in kinds.values():
        limit = CHUNK if alike[0].is_cpu else GPU_CHUNK // 8
        count = max(1, limit // max(1, min(alike[0].numel(), math.prod(CORNER))))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _corner(param: Tensor) -> Tensor:
    """A wide corner of a matrix, or as many evenly spaced weights of anything else."""
    tensor = whole(param.detach())
    if not is_matrix(param):
        return tensor.reshape(-1)[:: 1 + tensor.numel() // math.prod(CORNER)]
    matrix = (tensor[0] if looks_stacked(param) else tensor).flatten(1)
    corner = (matrix.T if len(matrix) > matrix.shape[1] else matrix)[: CORNER[0], : CORNER[1]]
    return corner.clone() if placement(param) else corner  # a view would keep the whole alive


def structure(matrices: Tensor) -> list[Tensor]:
    """How far each of a stack of wide matrices is from independent draws, in standard deviations.

    Training correlates the rows, and makes some rows and some columns larger than others. The
    second figure adds tails that are heavier than a normal's, which a table of two rows can show.
    """
    (rows, columns), each = matrices.shape[1:], (1, 2)
    centred = matrices - matrices[:, :1, :1]  # a constant's mean is rounded, and would leave a rest
    centred -= centred.mean(each, keepdim=True)
    centred /= centred.square().mean(each, keepdim=True).sqrt()
    gram, squares = centred @ centred.mT, centred.square()
    trace = gram.diagonal(0, *each).sum(1)
    spread = gram.square().sum(each) / trace.square() * rows * columns / (rows + columns + 1)
    variance = (squares - 1).square_().sum(each) / (rows * columns - 1)
    scores = [
        (spread - 1) * math.sqrt(rows * columns),
        (squares.mean(2).var(1) * columns / variance - 1) * math.sqrt(rows / 2),
        (squares.mean(1).var(1) * rows / variance - 1) * math.sqrt(columns / 2),
    ]
    tails = (variance - 2) * math.sqrt(rows * columns / 24)
    return list(torch.stack([*scores, tails]).nan_to_num(0.0, 0.0).clamp_min(0).cumsum(0)[-2:])


def sort(everyone: list[Facts], pretrained: bool | None) -> dict[Facts, int]:
    """The part of each parameter. Those that have one keep it."""
    matrices = [facts for facts in everyone if facts.matrix]
    ranks = _adapter_ranks(matrices) if pretrained is not False else set()

    def guess(facts: Facts) -> int:
        if facts.part is not None:
            return facts.part
        if _is_thin(facts) and facts.width in ranks:
            return ADAPTERS
        return TRAINED if facts.structured else FRESH

    votes = Counter(map(guess, matrices))
    guessed = votes[TRAINED] >= max(1, votes[FRESH])
    majority = TRAINED if (guessed if pretrained is None else pretrained) else FRESH
    # `pretrained=True` that only confirms the guess leaves a new head its own rate.
    overruled = pretrained is False or (pretrained and not guessed)

    def decide(facts: Facts) -> int:
        if facts.part is None and not facts.matrix:
            return ADAPTERS if votes.keys() == {ADAPTERS} else majority
        part = guess(facts)
        # Outliers alone may come from a sparse start, but among trained matrices they are learnt.
        follows = overruled or (facts.irregular and part == FRESH)
        return majority if follows and facts.part is None and part != ADAPTERS else part

    parts = {facts: decide(facts) for facts in everyone}
    fresh = [facts for facts in matrices if parts[facts] == FRESH]
    tables = [facts for facts in fresh if facts.part is None and _is_table(facts)]
    return parts | dict.fromkeys(tables if len(tables) < len(fresh) else [], TABLES)


def body(everyone: list[Facts], parts: dict[Facts, int], frozen: list[Shape]) -> int | None:
    """The part with the most tensors, unless that is a new head on a frozen body."""
    largest = Counter(parts[facts] for facts in everyone).most_common(1)[0][0]
    matrices = sum(facts.matrix for facts in everyone)
    return None if largest == FRESH and 0 < matrices**2 < len(frozen) else largest


def lone_outputs(everyone: list[Facts]) -> int:
    """The outputs of a layer whose weight and bias are all that trains, or else 0."""
    weight, *others = sorted((facts.shape for facts in everyone), key=len, reverse=True)
    return weight[0] if len(weight) > 1 and others == [weight[:1]] else 0


def _is_table(facts: Facts) -> bool:
    """`nn.Embedding` starts as a standard normal, far larger than layers, and rows move rarely."""
    rows, columns, *others = facts.shape
    return not others and rows > TABLE_ROWS and columns > TABLE_COLUMNS and facts.size > TABLE_SIZE


def _is_thin(facts: Facts) -> bool:
    return facts.width <= ADAPTER_RANK and max(facts.shape[:2]) > ADAPTER_ASPECT * facts.width


def _adapter_ranks(matrices: list[Facts]) -> set[int]:
    """Adapters are thin matrices down to a rank and up again, and most of what trains."""
    thin = [facts for facts in matrices if _is_thin(facts)]
    ranks = {f.width for f in thin if f.shape[0] == f.width}
    ranks &= {f.width for f in thin if f.shape[1] == f.width}
    ranks -= {f.width for f in matrices if f.shape[0] == f.shape[1]}  # a narrow model's own width
    count = sum(facts.width in ranks for facts in thin)
    return ranks if count >= ADAPTER_COUNT and 2 * count > len(matrices) else set()


def _is_one_block(matrices: list[Facts], part: int, frozen: list[Shape]) -> bool:
    """Pretrained matrices that are far too few for their size may be one block that is reused.

    Frozen matrices can rule that out, but trainers often keep them from the optimizer.
    """
    shapes = [facts.shape for facts in matrices] + (frozen if part == TRAINED else [])
    layers = _count_layers(shapes)
    if (2 * len(shapes)) ** 2 >= max(map(max, layers), default=0):
        return False
    if part == ADAPTERS:  # in a stack, each shape is there once for every block
        stacked = any(count > 1 for (a, b), count in _count_layers(frozen).items() if a != b)
        return not stacked and min(layers.values()) <= PROJECTIONS + 1  # and a pooler
    pairs = [a for a, b in layers if a < b and layers[a, b] == layers[b, a] == 1]  # feed-forward
    return part == TRAINED and any(layers[width, width] >= PROJECTIONS for width in pairs)


def _count_layers(shapes: list[Shape]) -> Counter[Shape]:
    return Counter(shape[:2] for shape in shapes if shape[0] <= MOST_ROWS)


def extent(members: list[Facts], part: int, frozen: list[Shape]) -> Extent:
    weights = sum(facts.weights for facts in members)
    matrices = [facts for facts in members if facts.matrix]
    if not matrices:  # vectors alone, or FSDP1's shards: together they count as a square matrix
        side = max(1, math.isqrt(weights))
        logs, nonzero = sum(f.log_sum for f in members), sum(f.nonzero for f in members)
        matrices = [Facts((side, side), weights, True, logs, nonzero, False, False, part)]
    sizes, defaults = [], []
    for facts in matrices:
        size = facts.size
        defaults.append(default := DEFAULT_SIZE / math.sqrt(math.prod(facts.shape[1:])))
        if part == TRAINED and size > 0:
            sizes.append(size)
        elif size > BLANK * default:
            sizes.append(max(size, default))
    uses = REPEATS if _is_one_block(matrices, part, frozen) else 1
    span, rank_span = (math.sqrt(uses * sum(f.width**power for f in matrices)) for power in (2, 1))
    # The lower median, which no odd tensor can raise.
    ranked = sorted(sizes or defaults)
    median = ranked[(len(ranked) - 1) // 2]
    # One in three, as for a single hidden layer between an embedding and a head.
    orthogonal = 3 * sum(facts.orthogonal for facts in matrices) >= len(matrices)
    scales = weights, len(matrices), median, span, rank_span
    return Extent(*scales, not sizes, uses > 1, orthogonal)
