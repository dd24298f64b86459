"""``explain``: points' contributions, columns' importance, and the risk deviation bound."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from kmedist.data import Distributions
from kmedist.data.kept_columns import trace_points
from kmedist.data.points import offsets_of, rows_of
from kmedist.errors import printable
from kmedist.learn.explain.attribution import AttributionRequest, attribute
from kmedist.learn.explain.importance import column_importance, covariate_importance
from kmedist.learn.fit import Fit
from kmedist.learn.labels import Label
from kmedist.learn.machine import Machine
from kmedist.learn.outcomes.calibration import BagLosses, ExplainedScore

_BAGS_AT_ONCE = 2048


@dataclass(eq=False, repr=False)
class Explanation:
    """What ``explain`` found.

    Attributes
    ----------
    points : DataFrame
        ``id`` of the bag; ``point``, its position there, from 0; ``file`` and ``row``, counting
        data rows from 1; ``weight``; ``score``; ``contribution``, their product; and any kept
        columns. A bag's contributions add up to its score.
    bags : DataFrame
        ``id``, ``target``, ``score``; and, where the bound applies, ``risk_deviation`` and
        ``risk_bound``.
    columns : DataFrame
        ``column`` and ``importance``, largest first: the root mean square change in the scores when
        each bag takes that column, or covariate, from another. It is computed on first use, on a
        seeded sample, and is NaN for a single bag.
    linearised : bool
        False if a point's score is the one that it would get as a bag of its own. True for a
        nonlinear level 2 or for views, where it is the bag's score plus the rate at which that
        changes as weight moves to the point.
    neutral : float
        The score that says nothing: 0, or a regression's mean response.
    """

    points: pd.DataFrame
    bags: pd.DataFrame
    linearised: bool
    neutral: float
    _importance: Callable[[], pd.DataFrame]

    def __repr__(self) -> str:
        counts = f"{len(self.bags):,} bags, {len(self.points):,} points"
        return printable(f"Explanation({counts})\n{self.bags}")

    def _repr_html_(self) -> str:
        tables = {"bags": self.bags, "points": self.points}
        return "".join(
            f"<b>{name}</b>{table.to_html(max_rows=10)}" for name, table in tables.items()
        )

    @cached_property
    def columns(self) -> pd.DataFrame:
        return self._importance()


def explain(fit: Fit, bags: Distributions, n_kept: int | None, target: Label | None) -> Explanation:
    """Explain each bag's score for ``target``, by all its points or by its ``n_kept`` strongest."""
    machine = fit.machine
    data, restore = bags.in_source_order()
    all_scores = fit.scores(data)
    subject = fit.calibration.explained_score(data, all_scores, target)
    scores = subject.factors * all_scores[np.arange(len(data)), subject.machines]
    bounds = None if subject.losses is None else machine.risk_bounds(data, subject.machines)
    losses = None if bounds is None else subject.losses
    scored, mean_losses = _attribute_in_batches(machine, data, subject, scores, n_kept, losses)

    point_table = _traced(data, scored)
    bag_table = pd.DataFrame({"id": data.ids, "target": subject.names, "score": scores})
    if losses is not None:
        bag_table["risk_deviation"] = np.abs(mean_losses - losses.at(np.arange(len(data)), scores))
        bag_table["risk_bound"] = bounds
    if restore is not None:
        counts = np.bincount(scored["bag"], minlength=len(data))
        point_table = point_table.iloc[rows_of(offsets_of(counts)[restore], counts[restore])]
        bag_table = bag_table.iloc[restore]
    return Explanation(
        points=point_table.reset_index(drop=True),
        bags=bag_table.reset_index(drop=True),
        linearised=not machine.is_linear,
        neutral=subject.neutral,
        _importance=partial(_importance_table, fit, data, subject.machines),
    )


def _importance_table(fit: Fit, data: Distributions, machines: np.ndarray) -> pd.DataFrame:
    """Weigh the columns and any covariates, largest first."""
    of_columns = column_importance(fit.point_scores, data, machines)
    names = data.columns or range(data.n_columns)
    rows = list(zip(names, of_columns, strict=True))
    if fit.covariates is not None:
        rows += covariate_importance(fit.covariates, data, machines).items()
    table = pd.DataFrame(rows, columns=["column", "importance"])
    if len(data) == 1:
        table["importance"] = np.nan
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _attribute_in_batches(
    machine: Machine,
    data: Distributions,
    subject: ExplainedScore,
    scores: np.ndarray,
    n_kept: int | None,
    losses: BagLosses | None,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Run ``attribute`` on a few bags at a time, since each has a row of coefficients."""
    offsets = data.offsets
    tables = []
    mean_losses = []
    batch_size = _BAGS_AT_ONCE
    features = machine.space.features
    if features is not None and features.max_bags_at_once is not None:
        batch_size = min(batch_size, features.max_bags_at_once)
    for start in range(0, len(data), batch_size):
        rows = slice(start, start + batch_size)
        batch = data[rows]
        coef = subject.factors[rows, None] * machine.coef[subject.machines[rows]]
        request = AttributionRequest(
            tangent=machine.tangent(batch, coef),
            scores=scores[rows],
            neutral=subject.neutral,
            n_kept=n_kept,
            losses=None if losses is None else losses.take(rows),
        )
        table, batch_losses = attribute(batch, request)
        tables.append(table.assign(bag=table["bag"] + start, place=table["place"] + offsets[start]))
        mean_losses.append(batch_losses)
    return pd.concat(tables, ignore_index=True), np.concatenate(mean_losses)


def _traced(data: Distributions, scored: pd.DataFrame) -> pd.DataFrame:
    """Make the public table of points from the one that ``attribute`` gives."""
    weights = scored["weight"].to_numpy()
    scores = scored["score"].to_numpy()
    values = {"weight": weights, "score": scores, "contribution": weights * scores}
    return trace_points(data, scored["place"].to_numpy(), values)
