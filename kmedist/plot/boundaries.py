"""Where a classifier's prediction changes, in two columns."""

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from kmedist.data import Bags, Distributions, Gaussians
from kmedist.data.bag_table import BagTable
from kmedist.data.sampling import sample_bags
from kmedist.errors import DataError, OptionError, withholding_warnings
from kmedist.kernels import Block
from kmedist.kernels.gaussians import full_covariances
from kmedist.learn.evaluation.scikit_learn import outputs_of
from kmedist.learn.model import Model
from kmedist.learn.tasks import final_model
from kmedist.plot.canvas import (
    as_label,
    column_names,
    draw_ellipses,
    prepare_axes,
    sample_positions,
    set_heading,
)
from kmedist.plot.colours import INK, class_colours, colour_by_label
from kmedist.read.open import as_collection
from kmedist.typing import DataLike

_GRID_STEPS = 100
MAX_BAGS = 300
MAX_POINTS = 6000
_PROBE_POINTS = 64


def decision_boundary(model: BaseEstimator, data: DataLike, *, ax: Axes | None = None) -> Axes:
    """Draw the regions where a classifier predicts each class, under the data.

    Bags are shown by their points, and Gaussians by their ellipses at one standard deviation.

    Each place is classified as a single point. A nonlinear level 2 finds such a point unlike any
    bag, so there it is classified as a bag of average shape that is centred on the place.

    Parameters
    ----------
    model : a fitted SMMClassifier or search, or a scikit-learn classifier of points
    data : Bags or Gaussians with 2 columns, or an (m, 2) table

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> means = [[0.0, 0.0], [0.0, 1.0], [2.0, 0.0], [2.0, 2.0]]
    >>> stars = Gaussians(means, [0.1, 0.2, 0.3, 0.1], labels=[0, 0, 1, 1])
    >>> ax = decision_boundary(SMMClassifier(level2=None).fit(stars), stars)
    """
    bags = as_collection(data)
    if not isinstance(bags, Distributions) or bags.n_columns != 2:
        raise DataError(
            f"A boundary is drawn over bags or Gaussians of two columns, not {bags}. Try bag_map."
        )
    if not _is_fitted_classifier(model):
        raise OptionError(
            f"A boundary needs a classifier that has been fitted, and {model!r} is not one."
        )
    ax = prepare_axes(ax)
    shown, block = _sample(ax, bags)
    x, y = _grid_around(block)
    places = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    probes = _probes(model, places, block, shown.columns)
    if isinstance(probes, Gaussians) or (isinstance(probes, Bags) and probes.sizes[0] > 1):
        set_heading(ax, "regions: an average bag, centred there", "small")
    # The probes are made up, so it is no news that they are unlike the training bags.
    with withholding_warnings():
        scores = outputs_of(model, probes)["scores"]
    _draw_regions(ax, x, y, scores, len(model.classes_))
    _draw_bags(ax, block, colour_by_label(ax, shown, model.classes_))
    x_name, y_name = column_names(shown.columns, 2)
    ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]], xlabel=as_label(x_name), ylabel=as_label(y_name))
    return ax


def _is_fitted_classifier(model: object) -> bool:
    if not isinstance(model, BaseEstimator) or not is_classifier(model):
        return False
    try:
        check_is_fitted(model)
    except NotFittedError:
        return False
    return True


def _sample(ax: Axes, bags: Distributions) -> tuple[Distributions, Block]:
    """Choose the bags to draw, and bring some points of each into memory."""
    limit = MAX_POINTS if bags.sizes.max() == 1 else MAX_BAGS
    shown, _ = bags[sample_positions(len(bags), limit, ax)].in_source_order()
    unweighted = shown.with_table(BagTable.from_ids(shown.ids))
    block, _ = sample_bags(unweighted, len(shown), MAX_POINTS, np.random.default_rng(0))
    return shown, block


def _grid_around(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Lay out the x and y coordinates of a grid that covers the block's points and ellipses."""
    variances = np.einsum("nii->ni", full_covariances(block))
    reach = 1.5 * np.sqrt(variances)
    low = (block.points - reach).min(axis=0)
    high = (block.points + reach).max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1)
    x, y = np.linspace(low - margin, high + margin, _GRID_STEPS).T
    return x, y


def _probes(
    model: BaseEstimator, places: np.ndarray, block: Block, columns: tuple[str, ...] | None
) -> np.ndarray | Distributions:
    """Make what the model classifies at each of the (n, 2) ``places``.

    That is a single point; or, for a nonlinear level 2, a bag or Gaussian with the block's average
    shape, centred on the place.
    """
    if not isinstance(model, Model):
        return places
    are_single_points = block.covariances is None and len(block) == block.n_bags
    if final_model(model).fit_.machine.level2 is None or are_single_points:
        return Bags(places, np.arange(len(places) + 1), columns=columns)
    if block.covariances is not None:
        mean_covariance = full_covariances(block).mean(axis=0)
        return Gaussians(places, np.tile(mean_covariance, (len(places), 1, 1)), columns=columns)
    centred = block.points - np.repeat(block.sums(), np.diff(block.offsets), axis=0)
    shares = block.weights / block.weights.sum()
    shape = centred[np.random.default_rng(0).choice(len(block), _PROBE_POINTS, p=shares)]
    points = (places[:, None] + shape - shape.mean(axis=0)).reshape(-1, 2)
    return Bags(points, _PROBE_POINTS * np.arange(len(places) + 1), columns=columns)


def _draw_regions(
    ax: Axes, x: np.ndarray, y: np.ndarray, scores: np.ndarray, n_classes: int
) -> None:
    """Shade and outline the part of the grid where each class has the highest score."""
    if scores.shape[1] == 1:
        scores = np.c_[-scores, scores]
    for code, colour in enumerate(class_colours(n_classes)):
        best_other = np.delete(scores, code, axis=1).max(axis=1)
        lead = (scores[:, code] - best_other).reshape(_GRID_STEPS, _GRID_STEPS)
        if lead.max() > 0:
            ax.contourf(x, y, lead, [0, np.inf], colors=[colour], alpha=0.13)
        if lead.min() < 0 < lead.max():
            ax.contour(x, y, lead, [0], colors=INK, linewidths=1.2)


def _draw_bags(ax: Axes, block: Block, bag_colours: np.ndarray) -> None:
    """Draw every point of the block, and any ellipse about it, in the colour of its bag."""
    bag_colours = np.broadcast_to(bag_colours, (block.n_bags, 4))
    colours = np.repeat(bag_colours, np.diff(block.offsets), axis=0)
    if block.covariances is not None:
        draw_ellipses(ax, block.points, full_covariances(block), colours)
    x, y = block.points.T
    ax.scatter(x, y, s=np.clip(3000 / len(block), 3, 14), c=colours, linewidths=0, alpha=0.8)
