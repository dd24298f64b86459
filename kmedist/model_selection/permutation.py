"""The permutation test of an evaluation: could labels that mean nothing score as well?"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeAlias

import numpy as np
import pandas as pd

from kmedist import context
from kmedist.cluster import progress
from kmedist.errors import warn, withholding_warnings
from kmedist.model_selection.folds import Repeat
from kmedist.store.checkpoints import Checkpoint, are_kept
from kmedist.tasks.base import Scorer
from kmedist.tasks.outputs import Outputs

# Takes *orders*, each of which says whose label every bag gets. Gives each of them back, with the
# tested bags' outputs from models that learned those labels.
Refitter: TypeAlias = Callable[[Iterable[np.ndarray]], Iterator[tuple[np.ndarray, Outputs]]]

_TIE = 1e-9


class LabelShuffler:
    """Draws orders in which whole groups exchange their labels.

    They do so within a *cell*, the bags that every split treats alike. So stratified folds stay so,
    and a site that is left out keeps its own labels. If no cell has two labels, whole cells
    exchange theirs. Groups of several labels shuffle those too, as paired samples must. If they
    ``are_classes``, such groups exchange only with others of their size, so that no class is lost.
    Otherwise a group takes as many of its donor's labels as it needs, going round if it is larger.
    """

    def __init__(
        self, labels: np.ndarray, groups: np.ndarray | None, repeat: Repeat, are_classes: bool
    ) -> None:
        columns = pd.DataFrame(labels.reshape(len(labels), -1))
        codes = columns.groupby(list(columns)).ngroup().to_numpy()
        cells = _cells(repeat)
        units = np.arange(len(codes)) if groups is None else pd.factorize(groups)[0]
        if not _are_mixed(codes, cells).any():
            units = cells
            cells = np.zeros_like(cells)
        sizes = np.bincount(units)
        self._bags = np.argsort(units, kind="stable")
        self._units = units[self._bags]
        self._starts = np.cumsum(sizes) - sizes
        self._sizes = sizes
        kinds = _are_mixed(codes, units) * sizes * are_classes
        self._families = cells[self._bags[self._starts]] * (sizes.max() + 1) + kinds
        self._places = np.arange(len(units)) - self._starts[self._units]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        donors = np.empty(len(self._families), np.int64)
        by_family = np.argsort(self._families, kind="stable")
        donors[by_family] = np.lexsort((rng.random(len(donors)), self._families))
        shuffled = self._bags[np.lexsort((rng.random(len(self._bags)), self._units))]
        order = np.empty_like(shuffled)
        donors = donors[self._units]
        order[self._bags] = shuffled[self._starts[donors] + self._places % self._sizes[donors]]
        return order


def _cells(repeat: Repeat) -> np.ndarray:
    cells = repeat.folds + 1
    for rows in repeat.trains:
        cells = 2 * cells
        cells[rows] += 1
        cells = pd.factorize(cells)[0]
    return cells


def _are_mixed(codes: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Whether each set of bags has more than one label."""
    some_code = np.empty(sets.max() + 1, np.int64)
    some_code[sets] = codes
    return np.bincount(sets, codes != some_code[sets]) > 0


def permutation_pvalue(
    refit: Refitter, scorer: Scorer, metric: str, repeat: Repeat, n_permutations: int, seed: int
) -> float | None:
    """The share of the orders, counting the true one, whose metric is as high as the true one's."""
    rng = np.random.default_rng([seed, 25])
    shuffler = LabelShuffler(scorer.labels, scorer.data.groups, repeat, scorer.classes is not None)
    drawn = (shuffler.draw(rng) for _ in range(n_permutations))
    rows = repeat.tested
    checkpoint = Checkpoint("permutations") if are_kept() else None
    saved = checkpoint.read() if checkpoint else None
    values: list[float] = [] if saved is None else saved[0].tolist()
    orders = islice(chain([np.arange(len(scorer.labels))], drawn), len(values), None)
    with (
        # Each fit is one of very many, and not worth a checkpoint of its own.
        context.using(checkpoint_folder=None),
        progress.stage("Permuting", n_permutations + 1 - len(values)) as advance,
        progress.listening(None),
        withholding_warnings(),
    ):
        for order, outputs in refit(orders):
            relabelled = scorer.of_rows(order[rows], scorer.weights[rows])
            estimate = relabelled.estimates(outputs, repeat.folds[rows])[metric]
            if estimate is None and not values:
                break
            values.append(np.inf if estimate is None else estimate.value)
            if checkpoint is not None:
                checkpoint.note(values)
            advance()
    if not values:
        warn("one-label-folds", f"No fold has two labels, so there is no {metric}, and no p-value.")
        return None
    return float(np.mean(np.array(values) >= values[0] - _TIE))
