"""The member of boosted trees, on the views of events.

Totals and ages act through thresholds, a few at a time, which suits trees better than a kernel.
They learn from a sample of the bags, which one task holds.
"""

from collections.abc import Iterator

import numpy as np

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import add_columns, add_task, add_value, graph_of, unique_name
from kmedist.compute.persist import persist_keys
from kmedist.compute.progress import Stage
from kmedist.data.sampling import choose_bags
from kmedist.kernels.features.table_views import aggregate_views
from kmedist.learn.stack.boosting import BinnedViews, boost
from kmedist.learn.stack.members import Member, MemberFit, StackInputs, StackJob

_FITTING = Stage("Fitting", is_long=True)
_MAX_BAGS = 2**15
_MAX_VALUES = 2**23


class BoostedTrees(Member, name="trees"):
    sees = "thresholds on a few of the counts, totals and ages at a time"

    @classmethod
    def suits(cls, inputs: StackInputs) -> bool:
        return bool(aggregate_views(inputs.space.features))

    def fit_many(self, job: StackJob) -> Iterator[list[MemberFit]]:
        features = self.inputs.space.features
        names = aggregate_views(features)
        n_bags = min(_MAX_BAGS, _MAX_VALUES // sum(features.views[name].width for name in names))
        rng = np.random.default_rng([job.seed, 39])
        rows = np.union1d(job.sample, choose_bags(None, len(job.examples.weights), n_bags, rng))
        values = self.inputs.view_values(rows, names)
        graph = graph_of(values)
        embeddings = add_columns(graph, values, slice(None))
        key = add_task(graph, unique_name("binned"), BinnedViews.fit, embeddings, views=names)
        binned = persist_keys(graph, [key], "Fitting level 2")

        examples = job.examples.take(rows)
        options = {"is_sampled": np.isin(rows, job.sample), "seed": job.seed}
        for train in job.trains:
            is_trained = np.isin(rows, train)
            folds = np.full(len(rows), -1, np.int8)
            folds[is_trained] = job.inner_folds(rows[is_trained])
            graph = dict(binned)
            shared = add_value(graph, unique_name("examples"), examples)
            task = add_task(graph, unique_name("trees"), boost, key, shared, folds=folds, **options)
            yield run_graph(graph, [task], _FITTING)
