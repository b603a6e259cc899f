"""Which parameters are hidden matrices, the ones that Muon orthogonalises."""

import re

from torch import Tensor, nn

MOST_ROWS = 20_000
_EMBEDDING_NAME = re.compile(r"emb|(^|[._])(pos|wte|wpe)($|[._])|token|bias_table")
_HEAD_NAMES = frozenset({"head", "lm_head", "classifier", "score", "qa_outputs"})
_NOT_MATRIX_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def is_matrix(weight: Tensor) -> bool:
    """More than one row and one column, once flattened behind the first axis."""
    return weight.ndim > 1 and 1 < weight.shape[0] < weight.numel()


def is_hidden_by_shape(weight: Tensor) -> bool:
    """The guess for bare parameters: a matrix, unless it has the rows of a vocabulary."""
    return is_matrix(weight) and weight.shape[0] <= MOST_ROWS


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The model's matrices and convolutions, less embeddings, norms and the head.

    Shapes find the candidates, since layer classes do not: GPT-2 brings its own.
    """
    named = list(model.named_parameters(remove_duplicate=False))
    others = {weight for name, weight in named if _EMBEDDING_NAME.search(name)}
    layers = [layer for layer in model.modules() if isinstance(layer, _NOT_MATRIX_LAYERS)]
    others.update(weight for layer in layers for weight in layer.parameters())
    matrices: set[Tensor] = {weight for _, weight in named if is_matrix(weight)}
    return matrices - others - _head(model)


def _head(model: nn.Module) -> set[Tensor]:
    """The last weight of each layer that is named as a head, or else of the whole model."""
    heads = [
        layer for name, layer in model.named_modules() if name.rpartition(".")[2] in _HEAD_NAMES
    ]
    return {
        weight
        for head in heads or [model]
        for weight in [weight for weight in head.parameters() if weight.ndim > 1][-1:]
    }
