"""Random Fourier features, with frequencies spread more evenly than independent draws."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy import special

from kmedist.errors import OptionError, check_choice
from kmedist.kernels.blocks import Block
from kmedist.kernels.features.feature_map import FeatureMap
from kmedist.kernels.gaussians import fourier_damping
from kmedist.kernels.kernel import Kernel
from kmedist.kernels.memory import require_memory
from kmedist.kernels.microaggregation import middle_means
from kmedist.loops.fourier import fourier_sums, structured_fourier_sums, structured_frequencies
from kmedist.loops.hadamard import MIN_WIDTH
from kmedist.loops.tiles import TILE_SEGMENTS

_METHODS = ("sobol", "orthogonal", "structured")
# Sobol points lose their evenness as dimensions are added, while orthogonal blocks gain.
_SOBOL_MAX_COLUMNS = 6
_STRUCTURED_MIN_COLUMNS = 96
_ROUNDS = 3
_CENTER_POINTS = 1024
_EDGE = 1e-12
# The float64 arrays as large as the frequencies that exist at once while those are drawn.
_DRAWING_COPIES = 4


@dataclass(frozen=True)
class RandomFeatures(FeatureMap, name="random"):
    """φ(x) = (cos ωᵀx, sin ωᵀx) / √f for f frequencies ω from a stationary kernel's spectrum.

    Parameters
    ----------
    n_components : int
        The number of features, 2f.
    method : {"auto", "sobol", "orthogonal", "structured"}
        Scrambled Sobol points; blocks of orthogonal directions with stratified radii; or such
        blocks made of Hadamard transforms, whose cost hardly grows with the columns. "auto" takes
        the first for up to 6 columns, and the last from 96.

    Examples
    --------
    >>> RandomFeatures(256, method="sobol")
    RandomFeatures(n_components=256, method='sobol')
    """

    needs_spectrum = True

    method: str = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, ("auto", *_METHODS))
        if self.n_components % 2:
            raise OptionError(
                "Random features come in sine and cosine pairs, so n_components must be even: "
                f"use {self.n_components + 1}."
            )

    def fit(
        self, kernel: Kernel, points: np.ndarray, weights: np.ndarray, seed: int, dtype: str
    ) -> Self:
        kernel.require_spectrum()
        d = points.shape[1]
        count = self.n_components // 2
        method = self.method
        rng = np.random.default_rng(seed)
        if method == "auto":
            method = _automatic_method(d)
        width = _padded_width(d) if method == "structured" else d
        purpose = f"Drawing {self.n_components:,} random features of {d:,} columns"
        require_memory(8 * _DRAWING_COPIES * count * width, purpose)
        if method == "structured":
            arrays = _structured(kernel, count, d, rng)
        else:
            draw = _sobol if method == "sobol" else _orthogonal
            directions, quantiles = draw(count, d, rng)
            arrays = {"frequencies": directions * _radii(kernel, quantiles, d)[:, None]}
        center = middle_means(points[:: len(points) // _CENTER_POINTS + 1])
        return self.with_params(method=method).with_fitted_state(
            kernel, dtype, center=center, **arrays
        )

    @property
    def n_columns(self) -> int:
        return len(self.arrays["center"])

    @property
    def lipschitz_constant(self) -> float:
        frequencies = self.arrays["frequencies"]
        return float(np.linalg.norm(frequencies, 2) / np.sqrt(len(frequencies)))

    def level2_gradient(self, coef: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        frequencies = self.arrays["frequencies"] / self.kernel.lengthscale
        cosines, sines = np.split(self.embed(Block.from_points(embeddings)), 2, axis=1)
        on_cosines, on_sines = np.split(coef, 2, axis=1)
        return (on_sines * cosines - on_cosines * sines) @ frequencies

    def sums(self, block: Block) -> np.ndarray:
        # The loops' scratch has a row of features for each segment of a tile.
        self._require_memory_for(max(block.n_bags, TILE_SEGMENTS))
        return block.through_words(self._sums)

    def _sums(self, block: Block) -> np.ndarray:
        """Compute ``sums`` for a block without words."""
        center = self.arrays["center"]
        frequencies = self.arrays["frequencies"]
        scale = 1 / self.kernel.lengthscales(len(center))
        weights = np.empty(len(block), self.dtype)
        np.multiply(block.weights, len(frequencies) ** -0.5, out=weights)
        bags = block.points, weights, block.offsets
        if self.method == "structured":
            sums = structured_fourier_sums(
                bags, center, scale, self.arrays["signs"], self.arrays["radii"], self.dtype
            )
        else:
            sums = fourier_sums(bags, center, scale, frequencies, self.dtype)
        if block.covariances is not None:
            damping = fourier_damping(block, frequencies * scale, self.dtype)
            sums.reshape(len(block), 2, -1)[:] *= damping[:, None]
        return sums


def _automatic_method(d: int) -> str:
    if d <= _SOBOL_MAX_COLUMNS:
        return "sobol"
    if d < _STRUCTURED_MIN_COLUMNS:
        return "orthogonal"
    return "structured"


def _radii(kernel: Kernel, quantiles: np.ndarray, d: int) -> np.ndarray:
    return kernel.frequency_radii(np.clip(quantiles, _EDGE, 1 - _EDGE), d)


def _stratified(count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one quantile from each of ``count`` equal strata.

    They are in order, so that a block's radii are nearly equal and its quadratic term nearly exact.
    """
    return (np.arange(count) + rng.random(count)) / count


def _padded_width(d: int) -> int:
    return max(MIN_WIDTH, 1 << (d - 1).bit_length())


def _structured(
    kernel: Kernel, count: int, d: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw the signs, radii and frequencies of structured orthogonal random features.

    Points are padded with zeros to a power of two, which changes no distance.
    """
    width = _padded_width(d)
    signs = rng.choice([-1.0, 1.0], (-(-count // width), _ROUNDS, width))
    radii = _radii(kernel, _stratified(count, rng), width)
    return {"signs": signs, "radii": radii, "frequencies": structured_frequencies(signs, radii, d)}


def _orthogonal(count: int, d: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw (count, d) unit directions in orthogonal blocks, and quantiles for their radii."""
    size = min(d, count)
    blocks = np.linalg.qr(rng.standard_normal((-(-count // size), d, size))).Q
    directions = blocks.transpose(0, 2, 1).reshape(-1, d)[:count]
    return directions, _stratified(count, rng)


def _sobol(count: int, d: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw (count, d) directions and their radii's quantiles from a scrambled Sobol sequence."""
    from scipy.stats import qmc

    uniform = qmc.Sobol(d, rng=rng).random_base2(int(np.ceil(np.log2(count))))[:count]
    # ω and −ω give the same feature, so half of the space is enough, covered twice as finely.
    uniform[:, 0] = 0.5 + uniform[:, 0] / 2
    normal = special.ndtri(np.clip(uniform, _EDGE, 1 - _EDGE))
    norms = np.linalg.norm(normal, axis=1)
    return normal / norms[:, None], special.gammainc(d / 2, norms**2 / 2)
