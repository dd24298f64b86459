"""``Events``: bags that are each one entity's rows as of some time. ``read_bags`` makes them."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from kmedist.compute.execution import compute
from kmedist.data.bag_table import BagTable
from kmedist.data.bags import Bags
from kmedist.data.event_columns import bare_preprocessor, fit_event_preprocessor, require_same_log
from kmedist.data.event_log import (
    call_in_memory,
    count_rows,
    cut_points,
    in_memory_if_small,
    time_ranges,
)
from kmedist.data.event_points import PointMaker, Spans
from kmedist.data.points import Points, offsets_of
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import Recipe, recording
from kmedist.data.sampling import choose_bags
from kmedist.data.timing import Timing, rounded_days
from kmedist.errors import OptionError
from kmedist.hashing import fingerprint
from kmedist.typing import PathLike, Seed

# Bags are histories of one period if a tenth of them span this share of all the time.
_MIN_SHARE_OF_A_HISTORY = 0.1
_SAMPLE_BAGS = 4096
_MIN_SAMPLE_BAGS = 16
_SAMPLE_ROWS = 2**19


@dataclass(frozen=True, eq=False)
class _Cut:
    """The rows of some bags. Copies of the bags share it, and so make their points only once."""

    log: Bags
    spans: Spans
    counts: np.ndarray
    maker: PointMaker

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.counts.clip(min=1) if self.maker.pads else self.counts

    @cached_property
    def starts(self) -> np.ndarray:
        return offsets_of(self.sizes)[:-1]

    @cached_property
    def points(self) -> Points:
        return cut_points(self.log, self.spans, self.sizes, self.maker)


class Events(Bags):
    """Bags of events, whose points are made from a ``log`` of all the entities' rows when needed.

    A point has the row's age in place of its time. A bag may be empty. Jobs take the ``padded``
    bags, in which such a bag has one point that is all gaps.

    Attributes
    ----------
    cutoffs : array of shape (m,), or None
        The time before which each bag's rows lie, if any was given.
    """

    _cut: _Cut
    cutoffs: np.ndarray | None

    @classmethod
    def from_log(
        cls,
        log: Bags,
        table: BagTable,
        entities: np.ndarray,
        cutoffs: np.ndarray | None,
        recipe: Recipe,
        like: Preprocessor | None = None,
    ) -> Self:
        """Cut a bag for each row of ``table``, of the log's entity at that position, or −1.

        The bags take the columns and the lookback of ``like``, or else have their own.
        """
        log = in_memory_if_small(log)
        events = cls.__new__(cls)
        events.table = table
        events.recipe = recipe
        events.cutoffs = cutoffs
        events._totals = None
        bare = bare_preprocessor(log, recipe)
        assert bare.timing is not None
        if like is not None:
            require_same_log(bare, like)
        timing = bare.timing if like is None else like.timing
        assert timing is not None
        spans, timing = _spans(log, entities, cutoffs, timing, like is not None, recipe)
        if cutoffs is None and timing.lookback is None:
            counts = np.where(entities < 0, 0, log.sizes[entities])
        else:
            counts = count_rows(log, timing.column, spans)
        assert log.columns is not None
        maker = PointMaker(log.columns, replace(like or bare, timing=timing))
        events._hold(_Cut(log, spans, counts, maker))
        return events.with_own_columns() if like is None else events

    def _hold(self, cut: _Cut) -> None:
        preprocessor = cut.maker.preprocessor
        self._cut = cut
        self._totals = None
        self.columns = preprocessor.output_columns
        self.recipe = recording(self.recipe, preprocessor)

    def _made_with(self, **changes: Any) -> Self:
        """Give the same bags, whose points another ``PointMaker`` makes."""
        events = copy.copy(self)
        events._hold(replace(self._cut, maker=replace(self._cut.maker, **changes)))
        return events

    def __repr__(self) -> str:
        return f"Events({len(self):,} bags, {self.counts.sum():,} rows, {self.shape[1]:,} columns)"

    @property
    def log(self) -> Bags:
        return self._cut.log

    @property
    def entities(self) -> np.ndarray:
        """Each bag's entity, as its position in the ``log``, or −1 if that lacks it."""
        return self._cut.spans.entities

    @property
    def counts(self) -> np.ndarray:
        return self._cut.counts

    @property
    def points(self) -> Points:  # type: ignore[override]
        return self._cut.points

    @property
    def _sizes(self) -> np.ndarray:  # type: ignore[override]
        return self._cut.sizes

    @property
    def _starts(self) -> np.ndarray:  # type: ignore[override]
        return self._cut.starts

    @property
    def shape(self) -> tuple[int, int]:
        assert self.columns is not None
        return len(self), len(self.columns)

    @property
    def preprocessor(self) -> Preprocessor:
        return self._cut.maker.preprocessor

    def _narrow_to(self, rows: np.ndarray, parent: Self) -> None:
        cut = self._cut
        self._cut = replace(cut, spans=cut.spans.take(rows), counts=cut.counts[rows])
        self._totals = None
        self.cutoffs = None if self.cutoffs is None else self.cutoffs[rows]

    def _check_totals(self, summary: np.ndarray) -> np.ndarray:
        # The log's weights were checked, and a few rows of it may well have equal ones.
        return np.where(summary[:, 0] > 0, summary[:, 0], 1)

    def padded(self) -> Self:
        return self if self._cut.maker.pads or self.counts.all() else self._made_with(pads=True)

    def in_source_order(self) -> tuple[Self, np.ndarray | None]:
        events = self.padded()
        if not self.log.points.is_lazy or (np.diff(self.entities) >= 0).all():
            return events, None
        order = self.reading_order()
        return events.take(order), np.argsort(order)

    def reading_order(self) -> np.ndarray:
        if not self.log.points.is_lazy:
            return super().reading_order()
        return np.argsort(self.entities, kind="stable")

    def with_own_columns(self) -> Self:
        """Choose the columns, means and categories afresh, from these bags' rows alone."""
        bare, columns, owners = self.sampled_columns()
        fitted = fit_event_preprocessor(
            bare, columns, owners, self.log, has_empty_bags=not self.counts.all()
        )
        return self._made_with(preprocessor=fitted)

    def with_columns_of(self, preprocessor: Preprocessor) -> Self:
        """Give the same rows and ages in other columns. One that the log lacks is all gaps."""
        return self._made_with(preprocessor=replace(preprocessor, timing=self._cut.maker.timing))

    def sampled_columns(self) -> tuple[Preprocessor, dict[str, np.ndarray], np.ndarray]:
        """Give the log's ``bare_preprocessor``, a sample's rows by column, and their entities."""
        assert self.recipe is not None
        bare = bare_preprocessor(self.log, self.recipe)
        timing = self._cut.maker.timing
        if self.cutoffs is not None:
            timing = replace(timing, origin=float(self.cutoffs.max()))
        sample = self._made_with(preprocessor=replace(bare, timing=timing), pads=False).sample()
        cut = sample._cut
        columns, owners = call_in_memory(cut.log, cut.spans, sample._raw_columns, ["samples"])
        return sample.preprocessor, columns, owners

    def _raw_columns(
        self, log: dict[str, np.ndarray], log_sizes: np.ndarray, spans: Spans
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Give the bags' rows by column, and each one's entity."""
        maker = self._cut.maker
        rows, sizes = maker.choose_rows(log["samples"], log_sizes, spans)
        of_rows = spans.take(np.repeat(np.arange(len(sizes)), sizes))
        return maker.raw_columns(log["samples"], rows, of_rows), of_rows.entities

    def sample(self) -> Self:
        """Bring a seeded sample of whole bags into memory: all of them, if they are few."""
        rng = np.random.default_rng(35)
        rows = rng.permutation(choose_bags(self.bag_weights, len(self), _SAMPLE_BAGS, rng))
        n_fitting = np.searchsorted(np.cumsum(self.counts[rows]), _SAMPLE_ROWS)
        sample = self.take(np.sort(rows[: max(n_fitting, _MIN_SAMPLE_BAGS)]))
        if not self.log.points.is_lazy:
            return sample
        known = np.unique(sample.entities[sample.entities >= 0])
        entities = np.where(sample.entities < 0, -1, np.searchsorted(known, sample.entities))
        cut = sample._cut
        log = self.log.take(known)._with_points_in_memory()
        sample._cut = replace(cut, log=log, spans=cut.spans._replace(entities=entities))
        return sample

    def preprocessed_anew(self, wanted: Preprocessor) -> Self:
        current = self.preprocessor
        if current == wanted:
            return self
        assert self.recipe is not None
        assert current.timing is not None
        require_same_log(bare_preprocessor(self.log, self.recipe), wanted)
        assert wanted.timing is not None
        origin = wanted.timing.origin
        has_same_spans = wanted.timing.lookback == current.timing.lookback and (
            self.cutoffs is not None or _covers(current.timing.origin, origin)
        )
        if has_same_spans:
            if replace(wanted, timing=current.timing) == current:
                return self
            return self._made_with(preprocessor=replace(wanted, timing=current.timing))
        return self.cut_again(self.recipe, wanted)

    def cut_again(self, recipe: Recipe, like: Preprocessor | None) -> Self:
        """Cut the same entities at the same times, as ``from_log`` does with these arguments."""
        events = self.from_log(self.log, self.table, self.entities, self.cutoffs, recipe, like)
        events.label_names = self.label_names
        return events.padded() if self._cut.maker.pads else events

    def with_stand_ins(self, values: dict[str, np.ndarray]) -> Self:
        """Give the same bags with each of some raw columns filled from a pool of values."""
        return self._made_with(stand_ins=values)

    def thin(self, size: int, *, random_state: Seed = 0) -> Self:
        raise OptionError(
            "Thinning would change the counts and totals of events. Leave it out; a lookback "
            "(--lookback) makes the bags smaller."
        )

    def with_rows(self, points: Points, offsets: np.ndarray, *, is_thinned: bool = False) -> Any:
        """Give plain bags of other rows, which no log can cut again."""
        bags = Bags.from_parts(points, offsets, self.table, self.columns, None)
        bags.recipe = self.recipe
        bags._is_thinned = True
        return bags

    def _get_bag(self, row: int) -> np.ndarray:
        return compute(self.take(np.array([row])).samples)

    def _with_points_in_memory(self) -> Any:
        """Give plain bags of these points."""
        events = self.padded()
        arrays = {name: np.array(compute(events.gather(name))) for name in events.points.essential}
        parts = (events.offsets, self.table, self.columns, events.weight_totals)
        return Bags.from_parts(Points(arrays), *parts)

    def fingerprint(self) -> str:
        parts = (tuple(self._cut.spans), self.columns, self.recipe, self._cut.maker.stand_ins)
        return fingerprint(self.log.fingerprint(), self.table.fingerprint(), parts)

    def save(self, path: PathLike, *, overwrite: bool = False, append: bool = False) -> None:
        """Write a Zarr store of the entities' rows, whatever their times, and of these bags.

        With ``append``, add the rows to those that the store has.
        """
        from kmedist.data.stored_events import storable

        storable(self, append).save(path, overwrite=overwrite, append=append)


def _covers(origin: float | None, wanted: float | None) -> bool:
    """Say whether new bags that count ages from ``origin`` suit a model that had the other."""
    if origin is None or wanted is None:
        return origin is wanted
    return origin >= wanted


def _spans(
    log: Bags,
    entities: np.ndarray,
    cutoffs: np.ndarray | None,
    timing: Timing,
    has_origin: bool,
    recipe: Recipe,
) -> tuple[Spans, Timing]:
    """Place the bags in time, and give the timing with the origin that this settles.

    Without cut-offs, histories of one period count back from the latest time of all, so that their
    ages tell how long an entity has been quiet. Other bags count from their own last rows, since
    ages would otherwise be a clock. With ``has_origin``, the ``timing`` has made that choice.
    """
    if cutoffs is not None:
        origins = stops = cutoffs
    else:
        firsts, lasts = time_ranges(log, timing.column)
        latest = float(lasts.max())
        if has_origin:
            origin = None if timing.origin is None else max(timing.origin, latest)
        else:
            usual_span = np.quantile(lasts - firsts, 0.9)
            are_histories = usual_span >= _MIN_SHARE_OF_A_HISTORY * (latest - firsts.min())
            origin = latest if are_histories and "window" not in recipe else None
        timing = replace(timing, origin=origin)
        origins = lasts[entities] if origin is None else np.full(len(entities), origin)
        stops = np.full(len(entities), np.inf)
    starts = origins - (np.inf if timing.lookback is None else timing.lookback)
    if timing.is_dated:
        starts = rounded_days(starts)
    return Spans(entities, starts, stops, origins), timing
