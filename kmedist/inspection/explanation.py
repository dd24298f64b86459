"""What ``explain`` gives: points' contributions, columns' importance, and the risk deviation bound."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from kmedist.cluster import progress
from kmedist.cluster.execution import compute
from kmedist.data import Distributions
from kmedist.data.bag_table import BagTable
from kmedist.data.coreset import file_and_row
from kmedist.data.moments import bag_moments
from kmedist.data.pieces import offsets_of, rows_of
from kmedist.data.points import Points
from kmedist.data.sampling import choose_bags, sample_bags
from kmedist.errors import OptionError, warn
from kmedist.features import RandomFeatures
from kmedist.inspection.attribution import Request, attribute
from kmedist.inspection.gradients import linearised
from kmedist.kernels import RBF, Block, Linear
from kmedist.kernels.gaussians import variances_of

_BAGS_AT_ONCE, _FEWEST_BAGS = 2048, 8
_SAMPLE_BAGS, _SAMPLE_VALUES, _FEWEST_POINTS = 128, 2**18, 4096


@dataclass(frozen=True, eq=False)
class ExplainedScore:
    """For each bag: the machine to explain, a factor of ±1 on its score, and what that score points to.

    ``neutral`` is the score that says nothing. ``loss`` is a loss of Lipschitz constant 1, with each bag's signs
    and margins, if the model has one.
    """

    machines: np.ndarray
    factors: np.ndarray
    names: np.ndarray
    neutral: float
    loss: tuple[str, np.ndarray, np.ndarray] | None

    @classmethod
    def only(cls, n_bags: int, name: str, target: Any, loss: Any) -> Self:
        if target is not None:
            raise OptionError(
                "This model has one score, so there is no target to choose. Leave it out."
            )
        return cls(
            np.zeros(n_bags, np.int64), np.ones(n_bags), np.full(n_bags, name, object), 0.0, loss
        )


@dataclass(eq=False, repr=False)
class Explanation:
    """What ``explain`` found.

    Attributes
    ----------
    points : DataFrame
        ``id`` of the bag; ``point``, its position there, from 0; ``file`` and ``row``, counting data rows from 1;
        ``weight``; ``score``; ``contribution``, their product; and any kept columns. A bag's contributions add up to
        its score.
    bags : DataFrame
        ``id``, ``target``, ``score``; and, where the bound applies, ``risk_deviation`` and ``risk_bound``.
    columns : DataFrame
        ``column`` and ``importance``, largest first: the root mean square change in the scores when each bag takes
        that column from another. It is computed on first use, on a seeded sample.
    linearised : bool
        False if a point's score is the one that it would get as a bag of its own. True for a nonlinear level 2,
        where it is the bag's score plus the rate at which that changes as weight moves to the point.
    neutral : float
        The score that says nothing: 0, or a regression's mean response.
    """

    points: pd.DataFrame
    bags: pd.DataFrame
    linearised: bool
    neutral: float
    _importance: Callable[[], pd.DataFrame]

    def __repr__(self) -> str:
        return f"Explanation({len(self.bags):,} bags, {len(self.points):,} points)\n{self.bags}"

    def _repr_html_(self) -> str:
        return "".join(
            f"<b>{name}</b>{getattr(self, name).to_html(max_rows=10)}"
            for name in ("bags", "points")
        )

    @cached_property
    def columns(self) -> pd.DataFrame:
        return self._importance()


def explain(model: Any, given: Distributions, top: int | None, target: Any) -> Explanation:
    data, restore = given.in_source_order()
    all_scores = model._all_scores(data)
    subject: ExplainedScore = model._explained_score(data, all_scores, target)
    scores = subject.factors * all_scores[np.arange(len(data)), subject.machines]
    slope = None if subject.loss is None else _slope_bound(model)
    tables, deviations, offsets = [], [], data.offsets
    for start in range(0, len(data), _BAGS_AT_ONCE):
        rows = slice(start, start + _BAGS_AT_ONCE)
        function = linearised(
            model._machine,
            data[rows],
            subject.factors[rows, None] * model.coef_[subject.machines[rows]],
        )
        loss = subject.loss and (subject.loss[0], subject.loss[1][rows], subject.loss[2][rows])
        request = Request(function, scores[rows], subject.neutral, top, loss if slope else None)
        table, mean_losses = attribute(data[rows], request)
        tables.append(table.assign(bag=table["bag"] + start, place=table["place"] + offsets[start]))
        if slope:
            deviations.append(
                np.abs(mean_losses - request.loss_of(np.arange(len(mean_losses)), scores[rows]))
            )
    found = pd.concat(tables, ignore_index=True)
    points, bags = (
        _traced(data, found),
        pd.DataFrame({"id": data.ids, "target": subject.names, "score": scores}),
    )
    if slope:
        bags["risk_deviation"] = np.concatenate(deviations)
        bags["risk_bound"] = (
            2 * slope * model.norms_[subject.machines] * _spreads(data, model.kernel_)
        )
    if restore is not None:
        counts = np.bincount(found["bag"], minlength=len(data))
        points, bags = (
            points.iloc[rows_of(offsets_of(counts)[restore], counts[restore])],
            bags.iloc[restore],
        )
    importance = partial(_importance, model, data, subject.machines)
    return Explanation(
        points.reset_index(drop=True),
        bags.reset_index(drop=True),
        model.level2_ is not None,
        subject.neutral,
        importance,
    )


def _traced(data: Distributions, found: pd.DataFrame) -> pd.DataFrame:
    owners, places = found["bag"].to_numpy(), found["place"].to_numpy()
    order = np.argsort(places)

    def taken(array: Any) -> np.ndarray:
        return compute(array[places[order]])[np.argsort(order)]

    columns = {"id": data.ids[owners], "point": places - data.offsets[owners]}
    if files := data.points.files:
        columns["file"], columns["row"] = file_and_row(files, taken(data.gather("source_rows")))
    columns |= {
        "weight": found["weight"],
        "score": found["score"],
        "contribution": found["weight"] * found["score"],
    }
    kept = {
        f"kept_{name}" if name in columns else name: taken(array)
        for name, array in data.kept.items()
    }
    return pd.DataFrame(columns | kept)


def _slope_bound(model: Any) -> float | None:
    """The most that a function of norm 1 can change in one lengthscale; None where the bound does not apply."""
    if model.level2_ is not None or not isinstance(model.kernel_, RBF | Linear):
        return None
    if isinstance(model.features_, RandomFeatures):
        frequencies = model.features_.arrays["frequencies"]
        return float(np.linalg.norm(frequencies, 2) / np.sqrt(len(frequencies)))
    return 1.0


def _spreads(data: Distributions, kernel: Any) -> np.ndarray:
    """Each bag's σ, in lengthscales."""
    variances = (
        variances_of(data.as_block())
        if data.points.has("covariances")
        else bag_moments(data, full=False)[1]
    )
    units = kernel.lengthscales(data.n_columns) if isinstance(kernel, RBF) else 1.0
    return np.sqrt((compute(variances) / units**2).sum(axis=1))


def _importance(model: Any, data: Distributions, machines: np.ndarray) -> pd.DataFrame:
    rng, d = np.random.default_rng(0), data.n_columns
    rows = choose_bags(
        None, len(data), _SAMPLE_BAGS if data.sizes.mean() > 8 else 8 * _SAMPLE_BAGS, rng
    )
    table = BagTable.of_ids(rows)
    block, _ = sample_bags(
        data[rows].with_table(table), len(rows), max(_FEWEST_POINTS, _SAMPLE_VALUES // d), rng
    )
    if len(rows) < _FEWEST_BAGS:
        warn(
            "few-bags",
            f"Columns are weighed by swapping them between bags, and {len(rows)} are too few. Give more.",
        )
    # Each bag takes the column from the next in a random ring.
    ring = rng.permutation(len(rows))
    givers = np.repeat(np.roll(ring, 1)[np.argsort(ring)], np.diff(block.offsets))
    donors = np.searchsorted(np.cumsum(block.weights), givers + rng.random(len(block)))
    donors = np.clip(donors, block.offsets[givers], block.offsets[givers + 1] - 1)

    def scores(arrays: dict[str, np.ndarray]) -> np.ndarray:
        bags = type(data).of_parts(
            Points(arrays), block.offsets, table, data.columns, np.ones(len(rows))
        )
        return model._all_scores(bags)[np.arange(len(rows)), machines[rows]]

    changes = np.zeros(d)
    with progress.stage("Weighing the columns", d) as advance, progress.listening(None):
        before = scores(_shuffled(block, donors, []))
        for column in range(d):
            if (
                block.points[donors, column] != block.points[:, column]
            ).any() or block.covariances is not None:
                changes[column] = np.sqrt(
                    np.mean((scores(_shuffled(block, donors, [column])) - before) ** 2)
                )
            advance()
    found = pd.DataFrame({"column": data.columns or np.arange(d), "importance": changes})
    return found.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _shuffled(block: Block, donors: np.ndarray, columns: list[int]) -> dict[str, np.ndarray]:
    """A Gaussian's column takes its variance along, and loses its correlations."""
    points = block.points.copy()
    points[:, columns] = block.points[donors][:, columns]
    if block.covariances is None:
        return {"samples": points, "weights": block.weights}
    variances = variances_of(block)
    variances[:, columns] = variances[donors][:, columns]
    if block.covariances.ndim < 3:
        return {"samples": points, "covariances": variances}
    covariances = block.covariances.copy()
    covariances[:, columns] = 0
    covariances[:, :, columns] = 0
    covariances[:, columns, columns] = variances[:, columns]
    return {"samples": points, "covariances": covariances}
