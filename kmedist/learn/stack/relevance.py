"""The relevance members: machines on the few features of the views that go with the labels.

A ridge member counts all of a view's features alike, so one small population among hundreds, or
one column among thousands, drowns. These weigh each feature by its correlation with the targets.
They learn from the validation sample, which one task holds.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import Graph, add_columns, add_task, add_value, graph_of, unique_name
from kmedist.compute.persist import persist_keys
from kmedist.compute.progress import Stage
from kmedist.embedding.small_bags import are_summaries
from kmedist.kernels.features.event_views import EVENT_VIEWS
from kmedist.learn.splits.folds import INNER_FOLDS
from kmedist.learn.stack.members import Examples, Member, MemberFit, StackJob
from kmedist.learn.stack.relevance_solving import SquashedViews, solve_relevance

_FITTING = Stage("Fitting", is_long=True)


class _Family(NamedTuple):
    """The kinds of view whose features compete in one member."""

    kinds: tuple[str, ...]
    sees: str


_FAMILIES = {
    "relevant_populations": _Family(
        ("shares", "presence"), "the few populations whose size or presence goes with the label"
    ),
    "relevant_columns": _Family(
        ("quantiles", "moments", "covariance"), "the few columns that go with the label"
    ),
    "relevant_events": _Family(
        tuple(EVENT_VIEWS), "the few counts, totals and ages that go with the label"
    ),
}


class Relevance(Member, name="relevance"):
    """A member for each family of views that the bags have."""

    n_folds = INNER_FOLDS

    def _view_names(self) -> dict[str, list[str]]:
        views = self.inputs.space.features.views.values()
        by_family = {
            name: [view.name for view in views if view.kind in family.kinds]
            for name, family in _FAMILIES.items()
        }
        if by_family["relevant_events"]:
            # Those describe the columns already.
            del by_family["relevant_columns"]
        return {name: names for name, names in by_family.items() if names}

    def describe(self) -> dict[str, str]:
        return {name: _FAMILIES[name].sees for name in self._view_names()}

    def fit_many(self, job: StackJob) -> Iterator[list[MemberFit]]:
        squashed = self._squash(job.sample)
        examples = job.sampled_examples()
        for train in job.trains:
            is_trained = job.is_sampled_from(train)
            folds = np.full(len(job.sample), -1, np.int8)
            folds[is_trained] = job.inner_folds(job.sample[is_trained], self.n_folds)
            graph = dict(squashed)
            shared = add_value(graph, unique_name("examples"), examples)
            solve = partial(self._solve, folds=folds)
            keys = [
                add_task(graph, unique_name("relevance"), partial(solve, name=name), key, shared)
                for name, key in zip(self._view_names(), squashed, strict=True)
            ]
            yield run_graph(graph, keys, _FITTING)

    @staticmethod
    def _solve(views: SquashedViews, examples: Examples, folds: np.ndarray, name: str) -> MemberFit:
        """Fit the member of this name, on a worker."""
        return solve_relevance(views, examples, folds)

    def _squash(self, rows: np.ndarray) -> Graph:
        """Fit each family's ``SquashedViews`` on some bags, and keep them on the workers."""
        inputs = self.inputs
        values = inputs.view_values(rows)
        graph = graph_of(values)
        is_summary = are_summaries(inputs.embedded_at(rows))
        fit = partial(SquashedViews.fit, is_summary=is_summary, seed=inputs.seed)
        keys = []
        for names in self._view_names().values():
            embeddings = add_columns(graph, values, inputs.space.features.columns_of(names))
            keys.append(add_task(graph, unique_name("squashed"), fit, embeddings, views=names))
        return persist_keys(graph, keys, "Fitting level 2")
