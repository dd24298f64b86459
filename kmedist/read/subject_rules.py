"""The statistical rules that tell which examples are one subject's.

A model that meets a person in both training and testing can score well by recognising the person.
These rules find such subjects in a column, in the bags' ids, or by a shared response. They take
plain arrays; ``subjects.py`` applies them to bags.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from kmedist.data.survival import first_column
from kmedist.read.leaks import (
    has_order_of,
    is_name_of_a_quantity,
    is_name_of_an_index,
    log_chance_of_agreement,
)
from kmedist.read.names import words_of

_NAME_OF_A_SUBJECT = re.compile(
    r"(subject|subj|patient|person|participant|volunteer|donor|individual|animal|mouse|rat"
    r"|customer|user) ?(id|no|nr|num|number|code|name)?|id|pid|ptid|u?subjid"
)
_NAME_OF_AN_OCCASION = re.compile(r"(.* )?(window|date|time|visit)( .*)?")
# A column goes with the label if chance would do as well at most this often.
_SIGNIFICANCE = 1e-3
_MAX_NUMBERED_CLASSES = 20
_MIN_SUBJECTS = 5
# A column with fewer values may well be a batch or a category.
_MANY_SUBJECTS = 10
# Examples whose labels differ count as one subject's if they are few, and their labels are alike.
_MAX_MEAN_SIZE = 10
_MIN_INTRACLASS_CORRELATION = 0.2
# The share of the examples whose class must have enough subjects for folds.
_MIN_SHARE_IN_FOLDS = 0.8
# Numbers that are nearly all distinct are no ids of subjects, but a measurement with a few ties.
_MAX_SHARE_DISTINCT = 0.8

# Subjects that no column names are guessed from less, so the evidence must be stronger.
# The fields of the ids P3_rep0 and s3r0 are two each, and p01 is one.
_FIELD = re.compile(r"[^\W\d_]*\d+|[^\W\d_]+")
_MAX_FIELDS = 8
_MIN_MEAN_REPLICATES = 1.5
_MAX_MEAN_REPLICATES = 20
_MAX_SHARE_ALONE = 0.2
_MAX_VARIATION_OF_SIZES = 0.4
_SPARE_DECIMALS = 3
# The gaps between measured values vary about as much as their mean, and those of doses hardly.
_MIN_VARIATION_OF_GAPS = 0.4


@dataclass(frozen=True)
class _Labels:
    """The examples' labels, or the first of several, and their codes from 0."""

    values: np.ndarray
    codes: np.ndarray

    @classmethod
    def from_array(cls, labels: np.ndarray) -> Self:
        values = first_column(labels)
        return cls(values, pd.factorize(values, use_na_sentinel=False)[0])

    @property
    def are_numbers(self) -> bool:
        return self.values.dtype.kind in "iuf"

    @property
    def n_values(self) -> int:
        return int(self.codes.max()) + 1

    @cached_property
    def outcomes(self) -> np.ndarray:
        """The ranks of numbers, or else whether each example is of the commonest class."""
        if self.are_numbers and self.n_values > 2:
            return pd.Series(self.values).rank().to_numpy()
        return (self.codes == np.bincount(self.codes).argmax()).astype(np.float64)

    @property
    def are_responses(self) -> bool:
        return self.are_numbers and (
            self.n_values > _MAX_NUMBERED_CLASSES or not _are_whole(self.values)
        )


@dataclass(frozen=True)
class _Candidate:
    """A column that may name subjects.

    ``codes`` numbers each example's subject from 0, and ``sizes`` counts each subject's examples.
    A gap is a subject of its own.
    """

    name: str
    values: np.ndarray
    codes: np.ndarray
    sizes: np.ndarray

    @classmethod
    def from_column(cls, name: str, values: np.ndarray) -> Self:
        codes, distinct = pd.factorize(values)
        is_gap = codes < 0
        codes[is_gap] = len(distinct) + np.arange(is_gap.sum())
        return cls(name, values, codes, np.bincount(codes))

    @property
    def is_named(self) -> bool:
        return is_name_of_a_subject(self.name)

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind not in "biuf"

    @property
    def has_digits(self) -> bool:
        distinct = pd.Series(self.values).dropna().unique()
        return all(re.search(r"\d", str(value)) for value in distinct)

    def code_of_each_subject(self, codes: np.ndarray) -> np.ndarray | None:
        """Reduce (examples,) codes to (subjects,), or return None if some subject has two."""
        chosen = np.empty(len(self.sizes), np.int64)
        chosen[self.codes] = codes
        return chosen if (chosen[self.codes] == codes).all() else None


def is_name_of_a_subject(name: str) -> bool:
    """Say whether a column is named like ``patient``, ``donor_id`` or ``MouseNo``."""
    return _NAME_OF_A_SUBJECT.fullmatch(words_of(name)) is not None


def subject_of_bags(
    columns: Mapping[str, np.ndarray],
    labels: np.ndarray | None,
    label_key: str | None,
    key_parts: Collection[str],
    covariates: Mapping[str, np.ndarray] | None = None,
) -> str | None:
    """Name the column whose repeated values are subjects, if one is.

    A column qualifies if it is the label table's key, has a subject's name, or goes with the label;
    and if it leaves enough subjects for folds.

    Parameters
    ----------
    columns
        By name, an (n,) array with a value for each bag.
    labels
        The bags' (n,) or (n, k) labels, if they have any.
    label_key
        The column by which the labels were looked up.
    key_parts
        The columns that make up the bags' ids.
    covariates
        By name, the (n,) values that the job allows for, such as batches. It is expected of those
        that they go with the label somewhat, so that alone does not make them subjects.
    """
    known = None if labels is None else _Labels.from_array(labels)
    found = []
    for candidate in _repeating(columns):
        is_key = candidate.name == label_key
        is_part = candidate.name in key_parts
        if known is None:
            qualifies = (is_key or candidate.is_named) and len(candidate.sizes) >= _MIN_SUBJECTS
        else:
            is_covariate = _is_among(candidate, covariates or {})
            has_evidence = is_key or _is_subject(candidate, known, is_part, is_covariate)
            qualifies = has_evidence and (
                _are_surely_subjects(candidate, known)
                or _allows_folds(candidate, known, is_key or is_part)
            )
        if qualifies:
            found.append(candidate)

    def preference(candidate: _Candidate) -> tuple[bool | int, ...]:
        is_part = candidate.name in key_parts
        is_key = candidate.name == label_key
        return is_key, candidate.is_named, is_part, len(candidate.sizes), candidate.is_text

    if not found:
        return None
    return _widest(max(found, key=preference), found, known).name


def subject_of_rows(columns: Mapping[str, np.ndarray], labels: np.ndarray) -> str | None:
    """Name the column that holds the subjects of labelled rows, if one does.

    It is one of ids within which the label never varies, or one with a subject's name within
    which the label varies less. ``columns`` and ``labels`` have a value for each sampled row.
    """
    known = _Labels.from_array(labels)
    found = [candidate for candidate in _repeating(columns) if _groups_rows(candidate, known)]
    if not found:
        return None
    first = max(found, key=lambda each: (each.is_named, each.is_text, len(each.sizes)))
    return _widest(first, found, known).name


def _groups_rows(candidate: _Candidate, labels: _Labels) -> bool:
    """Say whether a column holds the ids of subjects, where each row is an example."""
    # Among rows, a few words such as cat and dog are a category, whatever the column's name.
    is_named = candidate.is_named and (
        candidate.has_digits or len(candidate.sizes) >= _MANY_SUBJECTS
    )
    if not _fixes_label(candidate, labels):
        has_enough = len(candidate.sizes) >= _MIN_SUBJECTS
        if not (is_named and has_enough and _labels_are_alike(candidate, labels)):
            return False
    if is_named and _are_surely_subjects(candidate, labels):
        return _are_ids(candidate, labels)
    return _allows_folds(candidate, labels, is_declared=False) and _are_ids(candidate, labels)


def _are_surely_subjects(candidate: _Candidate, labels: _Labels) -> bool:
    """Say whether a name shows subjects, even if they are too few for folds.

    It does not if the task is to tell who is who.
    """
    if not candidate.is_named or words_of(candidate.name) == "id":
        return False
    if not np.array_equal(candidate.codes, labels.codes):
        return True
    return labels.n_values < _MIN_SUBJECTS and not (candidate.values == labels.values).all()


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or not (values % 1 > 0).any()


def _repeating(columns: Mapping[str, np.ndarray]) -> list[_Candidate]:
    """Give the columns of text or whole numbers in which some value repeats."""
    candidates = (
        _Candidate.from_column(name, each) for name, each in columns.items() if _are_whole(each)
    )
    return [
        candidate for candidate in candidates if 1 < len(candidate.sizes) < len(candidate.codes)
    ]


def _is_among(candidate: _Candidate, covariates: Mapping[str, np.ndarray]) -> bool:
    """Say whether a column is a covariate, or divides the bags just as one of text does.

    A number does not count for the latter, since a few patients may each have an age of their own.
    """
    others = (_Candidate.from_column(name, values) for name, values in covariates.items())
    return candidate.name in covariates or any(
        other.is_text and np.array_equal(other.codes, candidate.codes) for other in others
    )


def _is_subject(
    candidate: _Candidate, labels: _Labels, is_key_part: bool, is_covariate: bool
) -> bool:
    """Say whether a column's name, or the way that bags' labels go with it, shows subjects."""
    if is_key_part and candidate.code_of_each_subject(labels.codes) is not None:
        return True
    if _fixes_label(candidate, labels):
        return True
    n_subjects = len(candidate.sizes)
    if candidate.is_named:
        return n_subjects >= _MIN_SUBJECTS
    name = candidate.name
    if is_covariate:
        return False
    if "|" in name or is_name_of_a_quantity(name) or _NAME_OF_AN_OCCASION.fullmatch(words_of(name)):
        return False
    are_few = len(candidate.codes) <= _MAX_MEAN_SIZE * n_subjects
    if n_subjects < _MANY_SUBJECTS or not (is_key_part or are_few):
        return False
    has_ids = is_key_part or candidate.is_text or is_name_of_an_index(name)
    return _labels_are_alike(candidate, labels) and (has_ids or _lack_order(candidate, labels))


def _lack_order(candidate: _Candidate, labels: _Labels) -> bool:
    """Say whether neighbouring numbers have unlike labels, as ids do and a measurement does not."""
    means = pd.Series(labels.outcomes).groupby(candidate.values).mean().to_numpy()
    # Independent means give twice the variance.
    return bool(len(means) > 1 and np.mean(np.diff(means) ** 2) > means.var())


def _fixes_label(candidate: _Candidate, labels: _Labels) -> bool:
    """Say whether each subject has one label, and chance would not give that."""
    codes = candidate.code_of_each_subject(labels.codes)
    if codes is None:
        return False
    return bool(log_chance_of_agreement(codes, candidate.sizes) < np.log(_SIGNIFICANCE))


def _labels_are_alike(candidate: _Candidate, labels: _Labels) -> bool:
    """Say whether labels vary clearly less within subjects than between them, by an F test."""
    outcomes = labels.outcomes
    n_subjects = len(candidate.sizes)
    n_repeats = len(outcomes) - n_subjects
    means = np.bincount(candidate.codes, outcomes) / candidate.sizes
    within = np.square(outcomes - means[candidate.codes]).sum() / n_repeats
    between = candidate.sizes @ np.square(means - outcomes.mean()) / (n_subjects - 1)
    if not within or within > (1 - _MIN_INTRACLASS_CORRELATION) * outcomes.var(ddof=1):
        return False
    pvalue = special.fdtrc(n_subjects - 1, n_repeats, between / within)
    return bool(pvalue < _SIGNIFICANCE)


def _allows_folds(candidate: _Candidate, labels: _Labels, is_declared: bool) -> bool:
    """Say whether subjects can be held out while others like them stay in training.

    They cannot if the column is the label in other words, or a site that has a class to itself.
    Fewer will do for a column that ``is_declared`` in the options, or by its name.
    """
    is_declared = is_declared or candidate.is_named
    n_subjects = len(candidate.sizes)
    # Each pair of a subject and a label that occurs, as one number.
    pairs = pd.unique(candidate.codes * labels.n_values + labels.codes)
    has_enough = np.bincount(pairs % labels.n_values) >= (2 if is_declared else 3)
    # A rare class with one subject is no reason to part the others' examples.
    if has_enough.sum() >= 2 and has_enough[labels.codes].mean() >= _MIN_SHARE_IN_FOLDS:
        return True
    if not labels.are_numbers or labels.n_values < _MIN_SUBJECTS:
        return False
    if n_subjects < (_MIN_SUBJECTS if is_declared else _MANY_SUBJECTS):
        return False
    is_copy = not candidate.is_text and has_order_of(candidate.values, labels.values)
    if labels.are_responses:
        return is_declared or not is_copy
    # Whole numbers may be scores, or the names of classes.
    return not is_copy and (candidate.is_named or n_subjects > labels.n_values)


def _are_ids(candidate: _Candidate, labels: _Labels) -> bool:
    """Say whether values that fix the label are ids, and not a measurement that it follows."""
    if candidate.is_text:
        return True
    if np.isnan(candidate.values).any() or is_name_of_a_quantity(candidate.name):
        return False
    if candidate.is_named or is_name_of_an_index(candidate.name):
        return True
    n_subjects = len(candidate.sizes)
    if n_subjects < _MANY_SUBJECTS or n_subjects > _MAX_SHARE_DISTINCT * len(candidate.codes):
        return False
    # Ids come in runs or jump between labels, where a measurement changes the label seldom.
    lie_together = np.count_nonzero(np.diff(candidate.codes)) == n_subjects - 1
    _, firsts = np.unique(candidate.values, return_index=True)
    if labels.are_responses:
        responses = labels.values[firsts]
        return bool(np.mean(np.diff(responses) ** 2) > responses.var() / 2)
    codes = labels.codes[firsts]
    random_changes = 1 - np.square(np.bincount(codes) / len(codes)).sum()
    return bool(lie_together or np.mean(np.diff(codes) != 0) > random_changes / 2)


def _widest(first: _Candidate, found: list[_Candidate], labels: _Labels | None) -> _Candidate:
    """Go up from one subject to any that holds it, as from a slide to its patient."""
    chosen = first
    for wider in sorted(found, key=lambda candidate: -len(candidate.sizes)):
        owners = chosen.code_of_each_subject(wider.codes)
        if owners is None or len(wider.sizes) == len(chosen.sizes):
            continue
        if wider.is_named:
            chosen = wider
        elif labels is not None and len(wider.sizes) >= _MANY_SUBJECTS:
            # Counting each subject once, so that two who are of one age do not become one.
            _, firsts = np.unique(chosen.codes, return_index=True)
            if _fixes_label(
                _Candidate.from_column(wider.name, owners),
                _Labels.from_array(labels.values[firsts]),
            ):
                chosen = wider
    return chosen


def subjects_in_ids(
    ids: np.ndarray, labels: np.ndarray, covariates: Mapping[str, np.ndarray] | None = None
) -> np.ndarray | None:
    """Give each bag's subject, if it is the start or one field of ids such as ``P3_rep0``.

    The ids of files begin with their sub-folders. The arguments are as for ``subject_of_bags``.
    """
    if ids.dtype.kind in "biuf":
        return None
    fields = [_FIELD.findall(str(name)) for name in ids]
    labels = first_column(labels)
    columns = {}
    for j in range(min(_MAX_FIELDS, max(map(len, fields)))):
        field = np.array(["".join(each[j : j + 1]) for each in fields], object)
        if _names_the_label(field, labels):
            continue
        start = np.array(["_".join(each[: j + 1]) or None for each in fields], object)
        if _may_be_subjects(start):
            columns[f"start {j}"] = start
        # A later field that merely goes with the label is more likely a visit.
        if j and all(field) and _may_be_subjects(field) and _determines(field, labels):
            columns[f"field {j}"] = field
    name = subject_of_bags(columns, labels, None, (), covariates)
    return None if name is None else columns[name]


def subjects_by_response(ids: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Give each bag's subject, if nearly all share a measured, fractional response with a few.

    Rounding would make ties too, but would leave many values alone, or fill a grid.
    """
    responses = first_column(labels)
    if responses.dtype.kind != "f" or not np.isfinite(responses).all():
        return None
    values, firsts, codes, sizes = np.unique(
        responses, return_index=True, return_inverse=True, return_counts=True
    )
    if (
        len(values) < _MANY_SUBJECTS
        or not (values % 1).any()
        or sizes.mean() > _MAX_MEAN_REPLICATES
    ):
        return None
    # Values with many more digits than their gaps need cannot have been tied by rounding.
    n_decimals = _SPARE_DECIMALS - int(np.log10(np.median(np.diff(values))))
    is_fine = np.mean(np.round(values, n_decimals) != values) > 0.5
    are_even = sizes.std() <= _MAX_VARIATION_OF_SIZES * sizes.mean()
    are_shared = are_even and np.mean(sizes == 1) <= _MAX_SHARE_ALONE
    # The deviations of a few counts are the roots of ratios.
    can_tie = _are_ratios(values) or _are_ratios(values**2)
    is_evident = are_shared or (is_fine and not can_tie)
    if sizes.mean() < _MIN_MEAN_REPLICATES or not is_evident or not _look_measured(values):
        return None
    names = [f"{name} ({value:g})" for name, value in zip(ids[firsts], values, strict=True)]
    return np.array(names, object)[codes]


def _are_ratios(values: np.ndarray) -> bool:
    """Say whether most values are ratios of small counts, such as 2/7, which tie by chance."""
    multiples = values[:1000, None] * np.arange(1, 101)
    return bool(np.mean((np.abs(multiples - np.rint(multiples)) < 1e-4).any(axis=1)) > 0.5)


def _may_be_subjects(names: np.ndarray) -> bool:
    """Say whether names repeat, and are many or numbered. A few plain words are categories."""
    distinct = pd.Series(names).dropna().unique()
    if len(names) < _MIN_MEAN_REPLICATES * len(distinct):
        return False
    return len(distinct) >= _MANY_SUBJECTS or all(re.search(r"\d", name) for name in distinct)


def _determines(values: np.ndarray, others: np.ndarray) -> bool:
    """Say whether examples with equal ``values`` always have equal ``others``."""
    return bool(pd.Series(others).groupby(values).nunique().max() == 1)


def _names_the_label(field: np.ndarray, labels: np.ndarray) -> bool:
    """Say whether a field is the class, or a planned dose, in other words."""
    if not (_determines(field, labels) and _determines(labels, field)):
        return False
    return labels.dtype.kind not in "iuf" or not _look_measured(np.unique(labels))


def _look_measured(values: np.ndarray) -> bool:
    """Say whether sorted numbers lie unevenly, on a plain and on a logarithmic scale."""
    scales = [values.astype(np.float64), np.log(values[values > 0].astype(np.float64))]
    gaps = [np.diff(scale) for scale in scales if len(scale) > max(2, len(values) - 2)]
    return bool(gaps) and all(each.std() > _MIN_VARIATION_OF_GAPS * each.mean() for each in gaps)
