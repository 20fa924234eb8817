"""What calibration learns about a matrix's inputs. Changing its weights by D costs trace(D.T @ H @ D)."""

import torch
from torch import Tensor

from swarm.model.layers.grad_accum_linear import product

# These shares of the diagonal are added to it. Rounding with GPTQ's usual 0.01 fits the calibration text too closely.
ROUNDING_DAMPING = 0.8
PRUNING_DAMPING = 0.03  # Pruning leaves far more to make up for.


class Hessian:
    """The sum of x @ x.T over the tokens x that reached a matrix."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self._sum = torch.zeros(inputs, inputs, device=device)
        self.tokens = 0

    def add(self, rows: Tensor) -> None:
        columns = rows.T.contiguous()
        self._sum += product(columns, columns)
        self.tokens += len(rows)

    @property
    def is_finite(self) -> bool:
        return bool(self._sum.diagonal().sum().isfinite())

    @property
    def is_zero(self) -> bool:
        return not self._sum.diagonal().any()

    def damp(self, damping: float) -> Tensor:
        """Turn the sum into a matrix that can be inverted, however singular it was, and return that.

        Each input gets a share of its own diagonal and of the median one, since a few huge activations would set the
        mean. The fewer tokens there were for each input, the less the correlations are trusted.
        """
        diagonal = self._sum.diagonal()
        self._sum /= diagonal[diagonal > 0].median()
        diagonal += (damping + len(diagonal) / self.tokens) * (diagonal + 1)
        return self._sum


def damp_further(hessian: Tensor, damping: float) -> None:
    diagonal = hessian.diagonal()
    diagonal += damping * (diagonal + diagonal.median())


def inverse_factor(hessian: Tensor, order: Tensor) -> Tensor:
    """Return the upper triangular U for which U.T @ U is the inverse, with the inputs in this order.

    Its row i says how the later inputs' weights best make up for an error in those of input i.
    """
    # The factor of the reversed matrix gives U by one triangular solve, which loses less than inverting would.
    backwards = order.flip(0)
    lower = torch.linalg.cholesky(hessian[backwards[:, None], backwards])
    inverse = torch.linalg.solve_triangular(lower, torch.eye(len(lower), device=lower.device), upper=False)
    del lower
    return inverse.flip(0, 1).contiguous()
