"""Which parameters are hidden matrices, the ones that Muon orthogonalises."""

import re
from collections.abc import Sequence

from torch import Tensor, nn

MOST_ROWS = 20_000
NARROWEST_EXPERT = 8
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)
_EMBEDDING_NAME = re.compile(r"emb|(^|[._])(pos|wte|wpe)($|[._])|token|bias_table")
_HEAD_NAMES = frozenset({"head", "lm_head", "classifier", "score", "qa_outputs"})
_NOT_MATRIX_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def is_matrix(weight: Tensor) -> bool:
    """More than one row and one column, once flattened behind the first axis."""
    return weight.ndim > 1 and 1 < weight.shape[0] < weight.numel()


def is_vocabulary(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.shape[0] > MOST_ROWS


def is_hidden_by_shape(weight: Tensor) -> bool:
    """The guess for bare parameters: a matrix, unless it has the rows of a vocabulary."""
    return is_matrix(weight) and not is_vocabulary(weight)


def looks_stacked(weight: Tensor) -> bool:
    """Whether three axes are `[experts, out, in]`, and not a convolution's `[out, in, kernel]`."""
    if weight.ndim != 3 or not is_matrix(weight):
        return False
    return weight.shape[1] > 1 and weight.shape[2] >= max(weight.shape[0], NARROWEST_EXPERT)


def stacks(model: nn.Module) -> dict[Tensor, bool]:
    """For each weight with three axes, whether it is a stack of matrices."""
    layers = [layer for layer in model.modules() if isinstance(layer, _CONVOLUTIONS)]
    kernels = {weight for layer in layers for weight in layer.parameters()}
    weights = [weight for weight in model.parameters() if weight.ndim == 3]
    return {weight: weight not in kernels and min(weight.shape[1:]) > 1 for weight in weights}


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The model's matrices and convolutions, less embeddings, norms and the head.

    Shapes find the candidates, since layer classes do not: GPT-2 brings its own.
    """
    named = list(model.named_parameters(remove_duplicate=False))
    layers = [layer for layer in model.modules() if isinstance(layer, _NOT_MATRIX_LAYERS)]
    others = {weight for layer in layers for weight in layer.parameters()}
    matrices: set[Tensor] = {weight for _, weight in named if is_matrix(weight)}
    return matrices - others - _embeddings_and_heads(named)


def left_out_by_name(named: Sequence[tuple[str, Tensor]]) -> set[Tensor]:
    """Embeddings and heads among `named_parameters()`, which does not list a tied head."""
    weights = [(name, weight) for name, weight in named if weight.ndim > 1]
    tables = {len(weight) for name, weight in weights if _EMBEDDING_NAME.search(name)}
    if not tables:
        return _embeddings_and_heads(named)
    (name, last), (final_name, _) = weights[-1], named[-1]
    tied = len(last) not in tables and name.rpartition(".")[0] != final_name.rpartition(".")[0]
    return _embeddings_and_heads(named, last_is_head=not tied)


def _embeddings_and_heads(
    named: Sequence[tuple[str, Tensor]], last_is_head: bool = True
) -> set[Tensor]:
    """A head is the last weight of each layer that is named as one, or else the last of all."""
    weights = [(name, weight) for name, weight in named if weight.ndim > 1]
    heads = {}
    for name, weight in weights:
        layers = name.split(".")[:-1]
        for depth, layer in enumerate(layers, 1):
            if layer in _HEAD_NAMES:
                heads[tuple(layers[:depth])] = weight
    last = list({weight: None for _, weight in weights})[-1:] if last_is_head else []
    embeddings = {weight for name, weight in named if _EMBEDDING_NAME.search(name)}
    return embeddings.union(heads.values() or last)
