"""Newton-Schulz iterations, which bring a matrix's singular values near 1."""

import torch
from torch import Tensor

# Each odd quintic is the closest to 1 on what those before it make of [0.002, 1], as in Amsel et
# al. (2025), with margins for rounding. Four do the work of Muon's five, and end at their size.
QUINTICS = (
    (7.1764, -19.0881, 13.1562),
    (4.0199, -3.355, 0.7256),
    (3.9793, -3.3078, 0.7145),
    (2.4706, -1.7533, 0.3632),
)
TINY = 1e-12  # a smaller norm may have underflowed, and the iteration explodes above a norm of 1
OBLONG = 1.5  # the aspect above which it takes fewer products to iterate on the Gram matrix


def orthogonalise(matrices: Tensor) -> Tensor:
    """For a stack of matrices."""
    (rows, columns), alone = matrices.shape[1:], len(matrices) == 1
    x: Tensor = matrices[0] if alone else matrices
    add_product = torch.addmm if alone else torch.baddbmm
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(TINY)
    # In 16 bits a Gram matrix gains negative eigenvalues, which explode by the third iteration.
    most = 2 if x.element_size() == 2 else len(QUINTICS)
    in_a_row = most if max(rows, columns) > OBLONG * min(rows, columns) else 1
    for start in range(0, len(QUINTICS), in_a_row):
        gram, factor, product = x.mT @ x if rows > columns else x @ x.mT, None, None
        for a, b, c in QUINTICS[start : start + in_a_row]:
            gram = gram if factor is None else factor @ gram @ factor
            factor = add_product(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(0, -2, -1).add_(a)
            product = factor if product is None else factor @ product
        assert product is not None
        x = x @ product.mT if rows > columns else product @ x
    return x.view_as(matrices)
