"""The permutation test of an evaluation: could labels that mean nothing score as well?"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd

from kmedist import context
from kmedist.compute import progress
from kmedist.errors import withholding_warnings
from kmedist.model_selection.exchange import Exchange, are_mixed, joint_codes, label_codes
from kmedist.model_selection.folds import Repeat
from kmedist.store.checkpoints import Checkpoint, are_kept
from kmedist.tasks.base import Scorer
from kmedist.tasks.outputs import Outputs

T = TypeVar("T")

# Takes *orders*, each of which says whose label every bag gets. Gives each of them back, with the
# tested bags' outputs from models that learned those labels.
Refitter: TypeAlias = Callable[[Iterable[np.ndarray]], Iterator[tuple[np.ndarray, Outputs]]]

_TIE = 1e-9


def exchange_within_folds(
    labels: np.ndarray, groups: np.ndarray, repeat: Repeat, are_classes: bool
) -> Exchange:
    """Let whole groups, which are codes from 0, exchange labels within their *cell*.

    A cell is the bags that every split treats alike. So stratified folds stay so, and a site that
    is left out keeps its own labels. A cell of one label or of one group has nothing to exchange
    within, so such cells exchange their labels whole, with one another.
    """
    codes = label_codes(labels)
    cells = _cells(repeat)
    if are_mixed(cells, groups).any():
        # The folds were not drawn for these groups, which are series of one label.
        cells = np.zeros_like(cells)
    is_whole = ~(are_mixed(codes, cells) & are_mixed(groups, cells))[cells]
    units = pd.factorize(np.where(is_whole, -1 - cells, groups))[0]
    strata = np.where(is_whole, -1, cells)
    if are_classes:
        # A unit of several classes exchanges only with those of its size, so that no class is lost.
        strata = joint_codes(strata, (are_mixed(codes, units) * np.bincount(units))[units])
    return Exchange(strata, units)


def _cells(repeat: Repeat) -> np.ndarray:
    cells = repeat.folds + 1
    for rows in repeat.trains:
        cells = 2 * cells
        cells[rows] += 1
        cells = pd.factorize(cells)[0]
    return cells


def metric_of_orders(
    refit: Refitter, scorer: Scorer, metric: str, repeat: Repeat, orders: Iterable[np.ndarray]
) -> Iterator[float | None]:
    """Give the held-out metric under each order of the labels, or None where it is not defined."""
    rows = repeat.tested
    for order, outputs in refit(orders):
        relabelled = scorer.of_rows(order[rows], scorer.weights[rows])
        estimate = relabelled.estimates(outputs, repeat.folds[rows])[metric]
        yield None if estimate is None else estimate.value


def permutation_pvalue(
    statistics: Callable[[Iterable[T]], Iterator[float | None]],
    observed: T,
    draw: Callable[[np.random.Generator], T],
    n_permutations: int,
    seed: int,
    margin: float = _TIE,
) -> float | None:
    """Give the share of labellings, counting the true one, whose statistic is as high as its own.

    A statistic that falls short of the true one's by less than ``margin`` counts as being as high.
    There is no p-value if the true labels have no statistic, as a cohort of one class has no AUROC.
    """
    rng = np.random.default_rng([seed, 25])
    drawn = (draw(rng) for _ in range(n_permutations))
    checkpoint = Checkpoint("permutations") if are_kept() else None
    saved = checkpoint.read() if checkpoint else None
    values: list[float] = [] if saved is None else saved[0].tolist()
    labellings = islice(chain([observed], drawn), len(values), None)
    with (
        # Each fit is one of very many, and not worth a checkpoint of its own.
        context.using(checkpoint_folder=None),
        progress.stage("Permuting", n_permutations + 1 - len(values)) as advance,
        progress.listening(None),
        withholding_warnings(),
    ):
        for value in statistics(labellings):
            if value is None and not values:
                return None
            values.append(np.inf if value is None else value)
            if checkpoint is not None:
                checkpoint.note(values)
            advance()
    return float(np.mean(np.array(values) >= values[0] - margin))
