"""What a model keeps of its training bags, so that a second cohort is not scored on them.

A *subject* is a group, or a bag where there are no groups. Only hashes are kept: of each bag's
content, of each subject's name, and a few bits of what some subjects were like.
"""

import re
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats

from kmedist.compute import progress
from kmedist.compute.execution import compute
from kmedist.data import Collection, Distributions, Embeddings
from kmedist.data.bag_statistics import means_and_deviations
from kmedist.data.bag_table import group_names
from kmedist.data.copies import NO_DIGEST, content_digests, row_digests
from kmedist.data.rows import Rows
from kmedist.data.survival import first_column
from kmedist.errors import DataError
from kmedist.store import columns
from kmedist.store.generation import Generation

# Of more bags or subjects, those with the least digests are kept, which is a random sample.
MAX_DIGESTS = 2**18
MAX_GATHERED_VALUES = 2**22
MAX_PROFILES = 512
MAX_FEATURES = 256
MIN_NAMESAKES = 4
# Namesakes are the same subjects if chance would make them so alike this rarely.
_LIKENESS_LEVEL = 0.001
# Names are a mere count if they start early, and use this share of the numbers up to the last.
_MIN_COUNTED_SHARE = 0.75
_MAX_FIRST_NUMBER = 3
_PREFIX = "training_"


@dataclass(frozen=True, eq=False)
class TrainingDigests:
    """Digests of the training bags.

    Attributes
    ----------
    contents, names : sorted arrays of int64
        Of the bags' content, and of the subjects' names.
    profiles : array of int64
        For the first of the ``names``, a SimHash of the subject's features: the columns' means and
        deviations, or else those of the embedding. Like subjects share more of its bits.
    scales : array of shape (2, features)
        The centre and the unit of each feature.
    kind : str
        That of the training data. Only data of the same kind has comparable content.
    n_bags : int
    n_groups : int or None
    is_complete : bool
        False if only a sample of the digests is kept.
    """

    contents: np.ndarray
    names: np.ndarray
    profiles: np.ndarray
    scales: np.ndarray
    kind: str
    n_bags: int
    n_groups: int | None
    is_complete: bool

    @classmethod
    def from_bags(cls, data: Collection) -> Self:
        """Digest the bags that a model is fitted on, in one pass over them."""
        with progress.listening(None):
            contents = np.setdiff1d(content_digests(data), [NO_DIGEST])
            names = _name_digests(data)
            distinct = np.unique(names)
            features = _subject_features(data, names, distinct[:MAX_PROFILES])
        scales = _scales_of(features, isinstance(data, Distributions))
        return cls(
            contents=contents[:MAX_DIGESTS],
            names=distinct[:MAX_DIGESTS],
            profiles=_sim_hashes(features, scales),
            scales=scales,
            kind=data.kind,
            n_bags=len(data),
            n_groups=None if data.groups is None else len(distinct),
            is_complete=max(len(contents), len(distinct)) <= MAX_DIGESTS,
        )

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """Digest a conditional model's training rows with their responses, or a sample of them."""
        n_sampled = min(len(rows), MAX_DIGESTS, max(1, MAX_GATHERED_VALUES // rows.x.shape[1]))
        with progress.listening(None):
            sample = rows.gather(np.linspace(0, len(rows) - 1, n_sampled).astype(np.int64))
        digests = row_digests(np.hstack([sample.x, sample.y]))[sample.weights > 0]
        nothing = np.empty(0, np.int64)
        return cls(
            contents=np.setdiff1d(digests, [NO_DIGEST]),
            names=nothing,
            profiles=nothing,
            scales=np.empty((2, 0)),
            kind="rows",
            n_bags=len(rows),
            n_groups=None,
            is_complete=n_sampled == len(rows),
        )

    def find_rows(self, rows: Rows) -> np.ndarray:
        """Mark those of some rows, which are in memory, that ``from_rows`` was given."""
        is_seen = np.isin(row_digests(np.hstack([rows.x, rows.y])), self.contents)
        self._refuse_if_incomplete(is_seen)
        return is_seen

    def _refuse_if_incomplete(self, is_seen: np.ndarray) -> None:
        if is_seen.any() and not self.is_complete:
            raise DataError(
                f"At least {is_seen.sum():,} of these examples were in training. The model was "
                "fitted on too many to recognise them all, and so to leave them out. Give only "
                "new ones."
            )

    def can_recognise(self, cohort: Collection) -> bool:
        """Whether a cohort's content can be compared with the training bags', once embedded."""
        is_embeddable = self.kind == Embeddings.kind and isinstance(cohort, Distributions)
        return len(self.contents) > 0 and (cohort.kind == self.kind or is_embeddable)

    def find(self, cohort: Collection, labels: np.ndarray) -> np.ndarray:
        """Mark the cohort's bags that were in training, or whose subjects were.

        The cohort must have the training data's columns and preprocessing.
        """
        is_seen = np.zeros(len(cohort), bool)
        with progress.listening(None):
            if cohort.kind == self.kind:
                is_seen = np.isin(content_digests(cohort), self.contents)
                self._refuse_if_incomplete(is_seen)
            if cohort.groups is not None:
                is_seen = pd.Series(cohort.groups).isin(cohort.groups[is_seen]).to_numpy()
            names = _name_digests(cohort)
            if not len(names):
                return is_seen
            is_namesake = np.isin(names, self.names) & ~is_seen
            if not is_namesake.any():
                return is_seen
            names_identify = self._names_identify(cohort, np.isin(names, self.names))
            if names_identify or self._are_alike(cohort, names, is_namesake, labels):
                self._refuse_if_incomplete(is_namesake)
                return is_seen | is_namesake
        return is_seen

    def _names_identify(self, cohort: Collection, is_namesake: np.ndarray) -> bool:
        """Whether a shared name alone shows a shared subject: a group's, unless they only count."""
        if self.n_groups is None and cohort.groups is None:
            return False
        names, firsts = np.unique(_subject_names(cohort), return_index=True)
        return not _are_a_count(group_names(names), is_namesake[firsts])

    def _are_alike(
        self, cohort: Collection, names: np.ndarray, is_namesake: np.ndarray, labels: np.ndarray
    ) -> bool:
        """Test whether subjects resemble their namesakes in training more than they do others.

        Each is also compared with the namesake of the subject next to it in the order of the
        labels, so that a likeness that only comes from the label does not count.
        """
        profiled = self.names[: len(self.profiles)]
        rows = np.flatnonzero(is_namesake & np.isin(names, profiled))
        first_labels = first_column(labels)[rows]
        subjects = pd.unique(names[rows[np.argsort(first_labels, kind="stable")]])
        if cohort.kind != self.kind or len(subjects) < MIN_NAMESAKES:
            return False
        features = _subject_features(cohort, names, subjects)
        if not features.size:
            return False
        theirs = _sim_hashes(features, self.scales)
        ours = self.profiles[np.searchsorted(profiled, subjects)]
        straight = _differing_bits(theirs, ours)
        crosswise = _differing_bits(np.r_[theirs[1:], theirs[:-1]], np.r_[ours[:-1], ours[1:]])
        test = stats.mannwhitneyu(straight, crosswise, alternative="less", method="asymptotic")
        return bool(test.pvalue < _LIKENESS_LEVEL)

    def header(self) -> tuple[dict[str, object], dict[str, tuple[np.ndarray, None]]]:
        """Give the attributes and arrays that store the digests."""
        facts = {
            name: getattr(self, name) for name in ("kind", "n_bags", "n_groups", "is_complete")
        }
        # A store has no empty arrays.
        arrays = {
            _PREFIX + name: (values, None)
            for name, values in vars(self).items()
            if name not in facts and values.size
        }
        return {"training": facts}, arrays

    @classmethod
    def from_store(cls, stored: Generation) -> Self | None:
        """Read the digests of a stored model. Return None if it was stored without any."""
        parts = dict(stored.attributes.get("training", {}))
        if not parts:
            return None
        for name in {field.name for field in fields(cls)} - parts.keys():
            array = stored.arrays.get(_PREFIX + name)
            parts[name] = np.empty(0, np.int64) if array is None else array.read()
        return cls(**parts)


def _subject_names(data: Collection) -> np.ndarray:
    return data.ids if data.groups is None else data.groups


def _name_digests(data: Collection) -> np.ndarray:
    """Hash the name of each bag's subject. Very many ids give none, and so stay in their store."""
    if data.groups is None and len(data) >= columns.MIN_DEFERRED_ROWS:
        return np.empty(0, np.int64)
    codes, names = pd.factorize(_subject_names(data))
    return pd.util.hash_array(group_names(names).astype(object)).view(np.int64)[codes]


def _subject_features(data: Collection, names: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Describe the first bag of each of some subjects, as (subjects, features).

    Single rows are not described, since that would tell too much of them.
    """
    if not len(subjects) or not isinstance(data, Distributions | Embeddings):
        return np.empty((0, 0))
    if data.sizes.max() == 1:
        return np.empty((0, 0))
    distinct, firsts = np.unique(names, return_index=True)
    bags = data[firsts[np.searchsorted(distinct, subjects)]]
    if isinstance(bags, Embeddings):
        step = 1 + bags.shape[1] // MAX_FEATURES
        return compute(bags.values[:, ::step]).astype(np.float64)
    kept = np.arange(min(bags.n_columns, MAX_FEATURES // 2))
    return compute(means_and_deviations(bags)[:, np.r_[kept, bags.n_columns + kept]])


def _scales_of(features: np.ndarray, are_moments: bool) -> np.ndarray:
    """Find the features' centres and units. A column's mean and deviation share one unit."""
    if not features.size:
        return np.empty((2, 0))
    # The mean of the middle half is robust, and is no one subject's value.
    centres = stats.trim_mean(features, 0.25)
    units = np.ones(len(centres))
    if are_moments:
        spreads = stats.trim_mean(np.abs(features - centres), 0.25)
        units = np.tile(spreads.reshape(2, -1).sum(axis=0), 2)
    return np.array([centres, np.where(units > 0, units, 1)])


def _sim_hashes(features: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Hash each row to 64 bits, which say on which side of some random planes it lies."""
    centres, units = scales
    # Stored models depend on these planes, and only RandomState's stream never changes.
    planes = np.random.RandomState(0).standard_normal((len(centres), 64))
    sides = (features - centres) / units @ planes > 0
    return np.packbits(sides.ravel()).view("<i8")


def _differing_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unpackbits((first ^ second).view(np.uint8)).reshape(-1, 64).sum(axis=1)


def _are_a_count(names: np.ndarray, is_namesake: np.ndarray) -> bool:
    """Whether names only count from the start, as p01 and p02 do, and as training's did."""
    matches = [re.fullmatch(r"(.*?)(\d{1,9})(\D*)", name) for name in names.tolist()]
    if not all(matches):
        return False
    parts = pd.DataFrame([match.groups() for match in matches if match])
    # A study may count its cases and its controls apart.
    bags = pd.DataFrame({"number": parts[1].astype(int), "is_namesake": is_namesake})
    counts = bags.groupby([parts[0], parts[2]])
    numbers = counts["number"]
    is_dense = numbers.size() >= _MIN_COUNTED_SHARE * numbers.max()
    starts_early = numbers.min() <= _MAX_FIRST_NUMBER
    return bool((is_dense & starts_early & counts["is_namesake"].any()).all())
