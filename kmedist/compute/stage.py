"""A stage: one run of a graph, as the progress display and a dry run know it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Stage:
    """One step of a job.

    ``label`` is only ever shown, and a stage with none is silent. A dry run stops at the first
    stage that ``is_long``, and times a few of its results. A sum has one result, which would take
    the whole stage to time, so it names its terms as ``sample_keys``.
    """

    label: str | None
    is_long: bool = False
    sample_keys: Sequence[Hashable] = ()


# A label alone stands for a short stage, and None for a silent one.
StageLike: TypeAlias = Stage | str | None


def as_stage(stage: StageLike) -> Stage:
    return stage if isinstance(stage, Stage) else Stage(stage)
