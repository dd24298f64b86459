"""A dry run: a job goes as far as its first long stage, and a few of that stage's tasks are timed here."""

import time
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import dask
from dask.optimization import cull
from dask.sizeof import sizeof
from fsspec import filesystem

_LONG_STAGES = (
    "Embedding",
    "Gram matrix",
    "Loading embeddings",
    "Predicting",
    "Explaining",
    "Fitting",
    "Squashing",
)
_SAMPLED_RESULTS = 3
# Other blocks may be larger than those tried, and results are copied to be sent.
_MEMORY_MARGIN = 2

_scratch: ContextVar[str | None] = ContextVar("kmedist_rehearsal", default=None)


@dataclass
class Plan(Exception):
    """Raised to end a dry run. ``seconds`` are those of one thread, and ``began`` is when the stage did."""

    stage: str
    n_tasks: int
    task_bytes: int
    output_bytes: int
    seconds: float
    began: float


@contextmanager
def rehearsal() -> Iterator[None]:
    with TemporaryDirectory(prefix="kmedist-") as folder, dask.config.set(scheduler="threads"):
        token = _scratch.set(folder)
        try:
            yield
        finally:
            _scratch.reset(token)


def is_dry_run() -> bool:
    return _scratch.get() is not None


def redirected(path: Any) -> Any:
    """Where a job's output really goes."""
    folder = _scratch.get()
    return path if folder is None else f"{folder}/{dask.base.tokenize(str(path))}"


def stop_if_long(graph: dict[Any, Any], keys: list[Any], label: str | None) -> None:
    folder = _scratch.get()
    if (
        folder is None
        or not keys
        or label is None
        or not (label in _LONG_STAGES or label.startswith("Writing"))
    ):
        return
    reached, whole, disk = time.perf_counter(), cull(graph, keys)[0], filesystem("file")
    # A sum has one result, which would take the whole stage to try.
    leaves = (
        keys
        if len(keys) > 1
        else [key for key in whole if isinstance(key, tuple) and "-pass-" in key[0]] or keys
    )
    tried, before = leaves[:: -(-len(leaves) // _SAMPLED_RESULTS)], disk.du(folder)
    # The first also loads the compiled loops.
    dask.get(cull(whole, tried[:1])[0], tried[:1])
    began, results = time.perf_counter(), dask.get(part := cull(whole, tried)[0], tried)
    seconds, peak = (time.perf_counter() - began) * len(whole) / len(part), 0
    tracemalloc.start()
    try:
        for key in tried:
            dask.get(cull(whole, [key])[0], key)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    output = (disk.du(folder) - before or sum(map(sizeof, results))) * len(keys) // len(tried)
    raise Plan(label, len(whole), _MEMORY_MARGIN * peak, output, seconds, reached)
