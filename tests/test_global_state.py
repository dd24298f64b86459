"""No job changes a setting that the user's own code shares."""

import copy
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import sklearn
from threadpoolctl import threadpool_info

import kmedist as km
from kmedist.solvers._compat import SVC

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(600, 2))
LABELS = np.arange(30) % 2
BAGS = km.Bags.from_arrays([RNG.normal(label, size=(20, 2)) for label in LABELS], labels=LABELS)
JOBS = {
    "embed": lambda: km.embed(BAGS, features="random"),
    "gram": lambda: km.gram(BAGS),
    "classify": lambda: km.SMMClassifier().fit(BAGS, LABELS).predict(BAGS),
    "regress": lambda: km.SMMRegressor(features=None).fit(BAGS, LABELS * 1.5),
    "rank": lambda: km.SMMRanker().fit(BAGS, LABELS),
    "one class": lambda: km.OneClassSMM().fit(BAGS),
    "conditional": lambda: km.ConditionalEmbedding(features=km.Nystrom(16)).fit(
        ROWS[:200, :1], ROWS[:200, 1]
    ),
    "coreset": lambda: km.squash_rows(ROWS, 20),
    "supervised": lambda: km.squash_supervised(ROWS, ROWS[:, 0] > 0, 20),
}


def global_state():
    return {
        "filters": list(warnings.filters),
        "floating point": np.geterr(),
        "random": np.random.get_state()[1].tolist(),
        "random position": np.random.get_state()[2],
        "threads": {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()},
        "dask": copy.deepcopy(dask.config.config),
        "scikit-learn": sklearn.get_config(),
        "environment": dict(os.environ),
    }


@pytest.mark.parametrize("name", JOBS)
def test_a_job_leaves_global_state_as_it_was(name):
    # The first run imports libraries, and some of those add filters of their own.
    with warnings.catch_warnings():
        JOBS[name]()
    before = global_state()
    JOBS[name]()
    assert global_state() == before


def test_machines_that_stop_early_in_many_threads_leave_the_filters_alone():
    gram = ROWS[:30] @ ROWS[:30].T
    before = list(warnings.filters)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            machines = list(
                pool.map(
                    lambda _: SVC(kernel="precomputed", max_iter=1).fit(gram, LABELS), range(100)
                )
            )
    finally:
        sys.setswitchinterval(interval)
    assert all(machine.fit_status_ == 1 for machine in machines)
    assert warnings.filters == before
