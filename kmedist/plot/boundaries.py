"""Where a classifier's prediction changes, in two columns."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kmedist.data import Bags, Distributions, Gaussians, as_collection
from kmedist.data.bag_table import BagTable
from kmedist.data.sampling import sample_bags
from kmedist.errors import DataError, OptionError
from kmedist.kernels import Block
from kmedist.kernels.gaussians import full_covariances
from kmedist.models.base import Model
from kmedist.plot.canvas import (
    axes,
    class_colours,
    coloured,
    column_names,
    ellipses,
    plain,
    sampled,
)
from kmedist.tasks.predictions import final_model, outputs_of

_GRID, _MOST_BAGS, _MOST_POINTS, _PROBE_POINTS = 100, 300, 6000, 64


def decision_boundary(model: Any, data: Any, *, ax: Axes | None = None) -> Axes:
    """A classifier's regions, under the bags' points or the Gaussians' ellipses at one standard deviation.

    Each place is classified as a single point. A nonlinear level 2 finds such a point unlike any bag, so there it
    is classified as a bag of average shape that is centred on the place.

    Parameters
    ----------
    model : a fitted SMMClassifier or search, or a scikit-learn classifier of points
    data : Bags or Gaussians with 2 columns, or an (m, 2) table

    Examples
    --------
    >>> from kmedist import SMMClassifier
    >>> stars = Gaussians([[0.0, 0.0], [0.0, 1.0], [2.0, 0.0], [2.0, 2.0]], [0.1, 0.2, 0.3, 0.1], labels=[0, 0, 1, 1])
    >>> ax = decision_boundary(SMMClassifier(level2=None).fit(stars), stars)
    """
    bags = as_collection(data)
    if not isinstance(bags, Distributions) or bags.n_columns != 2:
        raise DataError(
            f"A boundary is drawn over bags or Gaussians of two columns, not {bags}. Try bag_map."
        )
    if not hasattr(model, "classes_"):
        raise OptionError(
            f"A boundary needs a classifier that has been fitted, and {model!r} is not one."
        )
    ax, classes = axes(ax), model.classes_
    bags, _ = bags[
        sampled(len(bags), _MOST_POINTS if bags.sizes.max() == 1 else _MOST_BAGS, ax)
    ].in_source_order()
    block, _ = sample_bags(
        bags.with_table(BagTable.of_ids(bags.ids)),
        len(bags),
        _MOST_POINTS,
        np.random.default_rng(0),
    )
    covariances = full_covariances(block)
    reach = 1.5 * np.sqrt(np.einsum("nii->ni", covariances))
    low, high = (block.points - reach).min(axis=0), (block.points + reach).max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1)
    x, y = np.linspace(low - margin, high + margin, _GRID).T
    places = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    probes = _probes(model, places, block, bags.columns)
    if isinstance(probes, Gaussians) or (isinstance(probes, Bags) and probes.sizes[0] > 1):
        ax.set_title("regions: an average bag, centred there", loc="left", fontsize="small")
    scores = outputs_of(model, probes, None)["scores"]
    scores = np.c_[-scores, scores] if scores.shape[1] == 1 else scores
    for code, colour in enumerate(class_colours(len(classes))):
        lead = (scores[:, code] - np.delete(scores, code, axis=1).max(axis=1)).reshape(_GRID, _GRID)
        if lead.max() > 0:
            ax.contourf(x, y, lead, [0, np.inf], colors=[colour], alpha=0.13)
        if lead.min() < 0 < lead.max():
            ax.contour(x, y, lead, [0], colors="#222222", linewidths=1.2)
    colours = np.repeat(
        np.broadcast_to(coloured(ax, bags, classes), (len(bags), 4)), np.diff(block.offsets), 0
    )
    if block.covariances is not None:
        ellipses(ax, block.points, covariances, colours)
    ax.scatter(
        block.points[:, 0],
        block.points[:, 1],
        s=np.clip(3000 / len(block), 3, 14),
        c=colours,
        linewidths=0,
        alpha=0.8,
    )
    names = column_names(bags.columns, 2)
    ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]], xlabel=plain(names[0]), ylabel=plain(names[1]))
    return ax


def _probes(model: Any, places: np.ndarray, block: Block, columns: Any) -> Any:
    if not isinstance(model, Model):
        return places
    if final_model(model).level2_ is None or (
        block.covariances is None and len(block) == block.n_bags
    ):
        return Bags(places, np.arange(len(places) + 1), columns=columns)
    if block.covariances is not None:
        return Gaussians(
            places,
            np.tile(full_covariances(block).mean(axis=0), (len(places), 1, 1)),
            columns=columns,
        )
    centred = block.points - np.repeat(block.sums(), np.diff(block.offsets), axis=0)
    shape = centred[
        np.random.default_rng(0).choice(
            len(block), _PROBE_POINTS, p=block.weights / block.weights.sum()
        )
    ]
    points = (places[:, None] + shape - shape.mean(axis=0)).reshape(-1, 2)
    return Bags(points, _PROBE_POINTS * np.arange(len(places) + 1), columns=columns)
