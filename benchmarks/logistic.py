"""The logistic loss on 100,000 × 512 bag embeddings that are held by a LocalCluster, beside
dask-ml.
"""

import warnings
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from distributed import wait

import kmedist as km
from benchmarks.measuring import best_time, header, row
from benchmarks.solver import labelled_embeddings


def objective(model: Any, values: np.ndarray, signs: np.ndarray) -> float:
    coef = np.ravel(model.coef_)
    return coef @ coef / 2 + np.logaddexp(0, -signs * (values @ coef + model.intercept_)).sum()


def main() -> None:
    from dask_ml.linear_model import LogisticRegression

    header("C = 1", "time", "as a multiple of ours", "excess objective")
    with km.connect() as client, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        embeddings, signs = labelled_embeddings()
        values = embeddings.values.compute()
        rows = -(-len(signs) // sum(client.nthreads().values()))
        model = km.SMMClassifier(level2=None, loss="logistic", C=1, calibrate=False)
        fast, ours = best_time(partial(model.fit, embeddings, signs))
        row("kmedist", f"{fast:.2f} s", "", "")
        # It is quickest with a block for each worker, in float64.
        x, y = client.persist(
            [embeddings.values.rechunk((rows, -1)).astype(float), da.from_array(signs > 0, rows)]
        )
        wait([x, y])
        # Its default, ADMM, is far slower. Left to itself it would standardise the columns, which
        # is another problem.
        peer = LogisticRegression(C=1, solver="lbfgs", solver_kwargs={"normalize": False})
        slow, theirs = best_time(partial(peer.fit, x, y), 1)
        excess = objective(theirs, values, signs) / objective(ours, values, signs) - 1
        row("dask-ml, L-BFGS", f"{slow:.1f} s", f"{slow / fast:.1f}×", f"{excess:+.1e}")
