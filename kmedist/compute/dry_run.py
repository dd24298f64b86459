"""A dry run: a job goes as far as its first long stage, a few of whose tasks are timed here."""

import math
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import dask
import fsspec
from dask.sizeof import sizeof

from kmedist import context
from kmedist.compute.graphs import Graph, Key, needed_for
from kmedist.compute.progress import Stage
from kmedist.hashing import fingerprint
from kmedist.typing import PathLike

_SAMPLED_RESULTS = 3
# Other blocks may be larger than those tried, and results are copied to be sent.
_MEMORY_MARGIN = 2


@dataclass(frozen=True)
class JobPlan:
    """What a job's first long stage would take. The fields are the keys of ``--dry-run``'s JSON.

    ``seconds`` run from the start of the job to the end of that stage, on ``n_threads`` threads.
    """

    stage: str
    n_tasks: int
    task_bytes: int
    output_bytes: int
    seconds: float
    n_threads: int


@dataclass
class _LongStageReached(Exception):
    """Unwinds a job to ``plan_job``. The stage began at ``began``, and needs ``seconds`` of CPU."""

    stage: str
    n_tasks: int
    task_bytes: int
    output_bytes: int
    seconds: float
    began: float


def plan_job(job: Callable[[], object], n_threads: int) -> JobPlan | None:
    """Run a job up to its first long stage, leaving nothing written. None if it has none."""
    began = time.perf_counter()
    try:
        with (
            TemporaryDirectory(prefix="kmedist-") as folder,
            dask.config.set(scheduler="threads"),
            context.using(dry_run_folder=folder),
        ):
            job()
    except _LongStageReached as reached:
        seconds = reached.began - began + reached.seconds / min(n_threads, reached.n_tasks)
        return JobPlan(
            reached.stage,
            reached.n_tasks,
            reached.task_bytes,
            reached.output_bytes,
            seconds,
            n_threads,
        )
    return None


def is_dry_run() -> bool:
    return context.current().dry_run_folder is not None


def output_path(path: PathLike) -> PathLike:
    """Give where a job's output goes: to ``path``, or in a dry run to a temporary folder."""
    folder = context.current().dry_run_folder
    return path if folder is None else f"{folder}/{fingerprint(str(path))}"


def stop_if_long(graph: Graph, keys: Sequence[Key], stage: Stage) -> None:
    """In a dry run, measure a long stage from a few of its results, and end the job there."""
    folder = context.current().dry_run_folder
    if folder is None or not keys or not stage.is_long:
        return
    began = time.perf_counter()
    graph = needed_for(graph, keys)
    candidates = list(stage.sample_keys or keys)
    sample = candidates[:: math.ceil(len(candidates) / _SAMPLED_RESULTS)]
    disk = fsspec.filesystem("file")
    bytes_before = disk.du(folder)

    # The first run also loads the compiled loops, so it is not timed.
    dask.get(needed_for(graph, sample[:1]), sample[:1])
    sample_began = time.perf_counter()
    sample_graph = needed_for(graph, sample)
    results = dask.get(sample_graph, sample)
    sample_seconds = time.perf_counter() - sample_began
    peak_bytes = _peak_bytes(graph, sample)

    sample_bytes = disk.du(folder) - bytes_before
    if sample_bytes == 0:
        # The stage writes nothing, so its output is what it returns.
        sample_bytes = sum(map(sizeof, results))
    raise _LongStageReached(
        stage=stage.label or "",
        n_tasks=len(graph),
        task_bytes=_MEMORY_MARGIN * peak_bytes,
        output_bytes=sample_bytes * len(keys) // len(sample),
        seconds=sample_seconds * len(graph) / len(sample_graph),
        began=began,
    )


def _peak_bytes(graph: Graph, keys: Sequence[Key]) -> int:
    """Measure the most memory that is in use while the keys are computed, one by one."""
    tracemalloc.start()
    try:
        for key in keys:
            dask.get(needed_for(graph, [key]), key)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
