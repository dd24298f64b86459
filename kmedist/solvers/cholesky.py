"""The Cholesky factor of a penalised matrix of second moments."""

import numpy as np
from scipy import linalg


def shifted_cholesky(square: np.ndarray, shift: float, growth: float) -> np.ndarray:
    """The lower factor of square + shift · I. While rounding swamps the shift, it grows."""
    # It is symmetric, so whichever way round suits LAPACK will do.
    square = square if square.flags.f_contiguous else square.T
    while True:
        shifted = square.copy(order="F")
        shifted[np.diag_indices_from(shifted)] += shift
        try:
            return linalg.cholesky(shifted, lower=True, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            shift *= growth
