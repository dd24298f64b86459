"""``explain``: points' contributions, columns' importance, and the risk deviation bound."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, Self, TypeAlias

import numpy as np
import pandas as pd

from kmedist.data import Collection, Distributions
from kmedist.data.kept_columns import trace_points
from kmedist.data.points import offsets_of, rows_of
from kmedist.errors import OptionError, printable
from kmedist.inspection.attribution import AttributionRequest, attribute
from kmedist.inspection.gradients import tangent_at
from kmedist.inspection.importance import column_importance
from kmedist.inspection.risk import BagLosses, has_risk_bound, is_linear, risk_bounds
from kmedist.machines.routes import Machine
from kmedist.solvers.losses import Loss

_BAGS_AT_ONCE = 2048

# The fields of ``BagLosses``.
LossTerms: TypeAlias = tuple[Loss, np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class ExplainedScore:
    """The choice among a model's scores of the one to explain, for each bag.

    A bag has a machine, a factor of ±1 on that machine's score, and the name of what the score
    points to. ``neutral`` is the score that says nothing. ``loss`` is given if the model's loss has
    a Lipschitz constant of 1.
    """

    machines: np.ndarray
    factors: np.ndarray
    names: np.ndarray
    neutral: float
    loss: LossTerms | None

    @classmethod
    def only(cls, n_bags: int, name: str, target: Hashable, loss: LossTerms | None) -> Self:
        """The score of a model that has just one, and so takes no ``target``."""
        if target is not None:
            raise OptionError(
                "This model has one score, so there is no target to choose. Leave it out."
            )
        names = np.full(n_bags, name, object)
        return cls(np.zeros(n_bags, np.int64), np.ones(n_bags), names, 0.0, loss)


class Explainable(Protocol):
    """What ``explain`` needs of a fitted support measure machine."""

    @property
    def _machine(self) -> Machine: ...

    @property
    def norms_(self) -> np.ndarray: ...

    def _scores(self, data: Collection, /) -> np.ndarray: ...

    def _point_scores(self, data: Collection, /) -> np.ndarray: ...

    def _covariate_importance(
        self, data: Collection, machines: np.ndarray, /
    ) -> dict[str, float]: ...

    def _explained_score(
        self, data: Collection, scores: np.ndarray, target: Hashable, /
    ) -> ExplainedScore: ...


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


def explain(
    model: Explainable, bags: Distributions, n_kept: int | None, target: Hashable
) -> Explanation:
    """Explain each bag's score for ``target``, by all its points or by its ``n_kept`` strongest."""
    machine = model._machine
    data, restore = bags.in_source_order()
    all_scores = model._scores(data)
    subject = model._explained_score(data, all_scores, target)
    scores = subject.factors * all_scores[np.arange(len(data)), subject.machines]
    losses = None
    if subject.loss is not None and has_risk_bound(machine):
        losses = BagLosses(*subject.loss)
    scored, mean_losses = _attribute_in_batches(machine, data, subject, scores, n_kept, losses)

    point_table = _traced(data, scored)
    bag_table = pd.DataFrame({"id": data.ids, "target": subject.names, "score": scores})
    if losses is not None:
        bag_table["risk_deviation"] = np.abs(mean_losses - losses.at(np.arange(len(data)), scores))
        bag_table["risk_bound"] = risk_bounds(machine, model.norms_[subject.machines], data)
    if restore is not None:
        counts = np.bincount(scored["bag"], minlength=len(data))
        point_table = point_table.iloc[rows_of(offsets_of(counts)[restore], counts[restore])]
        bag_table = bag_table.iloc[restore]
    return Explanation(
        points=point_table.reset_index(drop=True),
        bags=bag_table.reset_index(drop=True),
        linearised=not is_linear(machine),
        neutral=subject.neutral,
        _importance=partial(_importance_table, model, data, subject.machines),
    )


def _importance_table(
    model: Explainable, data: Distributions, machines: np.ndarray
) -> pd.DataFrame:
    """Weigh the columns and any covariates, largest first."""
    of_columns = column_importance(model._point_scores, data, machines)
    names = data.columns or range(data.n_columns)
    rows = [
        *zip(names, of_columns, strict=True),
        *model._covariate_importance(data, machines).items(),
    ]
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
            tangent=tangent_at(machine, batch, coef),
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
    """The public table of points, from ``attribute``'s."""
    weights = scored["weight"].to_numpy()
    scores = scored["score"].to_numpy()
    values = {"weight": weights, "score": scores, "contribution": weights * scores}
    return trace_points(data, scored["place"].to_numpy(), values)
