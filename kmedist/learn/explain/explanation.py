"""``explain``: points' contributions, columns' shares, and the risk deviation bound."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from kmedist.data import Distributions
from kmedist.data.kept_columns import trace_points
from kmedist.data.points import offsets_of, rows_of
from kmedist.data.sampling import choose_bags
from kmedist.errors import printable
from kmedist.learn.explain.attribution import attribute_in_batches
from kmedist.learn.explain.column_shares import ColumnWeights, scores_of_some, weigh_columns
from kmedist.learn.fit import Fit
from kmedist.learn.labels import Label
from kmedist.learn.outcomes.calibration import ExplainedScore

_SAMPLE_BAGS = 128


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
    by_column : DataFrame
        A row for each bag, indexed by its id, with a signed share for each of your own columns and
        each covariate. A row adds up to the bag's score less the mean score, for the same target,
        of the bags that were explained. So explain bags of every class together; a single bag's
        shares are NaN. It is computed on first use.
    columns : DataFrame
        ``column`` and ``importance``, largest first: the root mean square of that column's shares,
        with what it does only together with other columns. It is computed on first use, on a seeded
        sample if the bags are many.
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
    _column_tables: "_ColumnTables"

    def __repr__(self) -> str:
        counts = f"{len(self.bags):,} bags, {len(self.points):,} points"
        return printable(f"Explanation({counts})\n{self.bags}")

    def _repr_html_(self) -> str:
        tables = {"bags": self.bags, "points": self.points}
        return "".join(
            f"<b>{name}</b>{table.to_html(max_rows=10)}" for name, table in tables.items()
        )

    @cached_property
    def by_column(self) -> pd.DataFrame:
        return self._column_tables.by_column()

    @cached_property
    def columns(self) -> pd.DataFrame:
        return self._column_tables.importance()


def explain(fit: Fit, bags: Distributions, n_kept: int | None, target: Label | None) -> Explanation:
    """Explain each bag's score for ``target``, by all its points or by its ``n_kept`` strongest."""
    machine = fit.machine
    data, restore = bags.in_source_order()
    all_scores = fit.scores(data)
    subject = fit.calibration.explained_score(data, all_scores, target)
    scores = subject.factors * all_scores[np.arange(len(data)), subject.machines]
    bounds = None if subject.losses is None else machine.risk_bounds(data, subject.machines)
    losses = None if bounds is None else subject.losses
    scored, mean_losses = attribute_in_batches(machine, data, subject, scores, n_kept, losses)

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
        _column_tables=_ColumnTables(
            fit, data, subject, all_scores, None if n_kept else scored, restore
        ),
    )


@dataclass(frozen=True, eq=False)
class _ColumnTables:
    """The arguments of ``weigh_columns``, and the positions that ``restore`` the bags' order."""

    fit: Fit
    data: Distributions
    subject: ExplainedScore
    all_scores: np.ndarray
    scored: pd.DataFrame | None
    restore: np.ndarray | None

    @cached_property
    def _weights(self) -> ColumnWeights:
        return weigh_columns(self.fit, self.data, self.subject, self.all_scores, self.scored)

    def by_column(self) -> pd.DataFrame:
        shares = self._weights.shares
        return shares if self.restore is None else shares.iloc[self.restore]

    def importance(self) -> pd.DataFrame:
        """Rank the columns, on a sample of the bags if those are many."""
        data = self.data
        n_bags = _SAMPLE_BAGS if data.sizes.mean() > 8 else 8 * _SAMPLE_BAGS
        if len(data) <= n_bags:
            weights = self._weights
        else:
            rows = choose_bags(None, len(data), n_bags, np.random.default_rng(0))
            subject = scores_of_some(self.subject, rows)
            weights = weigh_columns(self.fit, data[rows], subject, self.all_scores[rows])
        table = weights.importance.rename_axis("column").reset_index(name="importance")
        return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _traced(data: Distributions, scored: pd.DataFrame) -> pd.DataFrame:
    """Make the public table of points from the one that ``attribute`` gives."""
    weights = scored["weight"].to_numpy()
    scores = scored["score"].to_numpy()
    values = {"weight": weights, "score": scores, "contribution": weights * scores}
    return trace_points(data, scored["place"].to_numpy(), values)
