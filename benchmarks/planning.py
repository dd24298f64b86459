"""What the client spends on planning to embed 10 billion points × 8 for 100 workers.

Nothing is read or run.
"""

import time

import numpy as np
import psutil

import kmedist as km
from benchmarks.measuring import gaussian_bags, header, row
from kmedist.compute.bundles import bundle_tasks
from kmedist.compute.graphs import graph_of
from kmedist.compute.planning import chunk_rows
from kmedist.embedding.embed import plan_embedding
from kmedist.store.location import Location
from kmedist.store.stored_array import StoredArray

POINTS = 10**10
BAG_SIZE = 10_000
WORKERS = 100


def main() -> None:
    features = km.embed(gaussian_bags(50, 200, 8), features=km.RandomFeatures(512)).features
    like = np.broadcast_to(np.float32(0), (POINTS, 8))
    chunks = (chunk_rows(POINTS, 32), 8)
    stored = StoredArray.describe(
        Location("/nowhere"), "g", "samples", like, chunks, ("point", "column")
    )
    began = time.perf_counter()
    before = psutil.Process().memory_info().rss
    values, _ = plan_embedding(
        km.Bags(stored.to_dask(), np.arange(0, POINTS + 1, BAG_SIZE)), features
    )
    packed, keys = bundle_tasks(
        graph := graph_of(values), [key for (key,) in values.__dask_keys__()], WORKERS
    )
    seconds = time.perf_counter() - began
    grown = psutil.Process().memory_info().rss - before
    sent = sum(len(packed[key].func.keywords["content"]) for key in keys)
    header("steps", "tasks", "time", "memory", "sent to the scheduler")
    row(
        f"{len(graph):,}",
        f"{len(keys):,}",
        f"{seconds:.1f} s",
        f"{grown / 1e6:.0f} MB",
        f"{sent / 1e6:.0f} MB",
    )
