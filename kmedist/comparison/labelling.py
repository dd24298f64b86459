"""What a label means for a comparison: which sides it makes, and any order along them."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from kmedist.data import Distributions
from kmedist.data.bag_table import group_names
from kmedist.data.survival import is_survival, log_rank_scores
from kmedist.errors import DataError, listing
from kmedist.learn.labels import Label, numeric_labels, single_output
from kmedist.learn.outcomes import infer_outcome

# Two samples; classes; classes in an order; a numeric label; or times to an event.
Kind = Literal["samples", "classes", "grades", "number", "risk"]

_MAX_CLASSES = 50
_HALVES = ["lower", "upper"]
_RISK_HALVES = ["low risk", "high risk"]
_NAME_OF_CONTROLS = re.compile(
    r"(healthy|normal|untreated|unstimulated|uninfected|unaffected|non|not|no)( .*)?|non\w{4,}"
    r"|(.* )?(controls?|ctrl|ctl)|h[cdv]|wt|wild ?type|neg(ative)?|benign|placebo|vehicle|sham"
    r"|mock|dmso|unstim|baseline|before|pre( ?treatment)?|reference|false"
)


class Labelling(NamedTuple):
    """The ``sides`` that some bags are on, as positions among the ``names``.

    A number or a time to an event also gives each bag one of the ``scores`` along which a trend is
    tested. Those above 0.5 make the second side.
    """

    kind: Kind
    names: list[str]
    sides: np.ndarray
    scores: np.ndarray | None = None


def labelling_of(parts: Sequence[Distributions], groups: np.ndarray) -> Labelling:
    """Make sides of two collections, or of one collection's labels."""
    if len(parts) == 2:
        sides = np.repeat([0, 1], [len(part) for part in parts])
        return Labelling("samples", ["first", "second"], sides)
    [bags] = parts
    labels = _labels_of(bags)
    if is_survival(labels):
        return _by_risk(labels, groups)
    values, codes = np.unique(labels, return_inverse=True)
    if len(values) < 2:
        raise DataError(f"Every label is {str(values[0])!r}. A comparison needs two or more.")
    names = [str(value) for value in values]
    order = _stated_order(bags, values)
    if order is None and len(values) > 2 and not infer_outcome(labels)[0].predicts_classes:
        return _by_rank(labels, bags.ids)
    if len(values) > _MAX_CLASSES:
        raise DataError(
            f"The label has {len(values):,} classes, such as {listing(values, 3)}, and at most "
            f"{_MAX_CLASSES} can be compared. Check that it is the right column, or join some."
        )
    are_graded = len(values) > 2 and (order is not None or labels.dtype.kind in "iuf")
    if order is None:
        order = np.argsort([not names_controls(name) for name in names], kind="stable")
    kind: Kind = "grades" if are_graded else "classes"
    return Labelling(kind, [names[i] for i in order], np.argsort(order)[codes])


def labelling_like(
    parts: Sequence[Distributions], groups: np.ndarray, kind: Kind, names: list[str]
) -> Labelling:
    """Divide a new cohort into the sides of an earlier comparison, or refuse it."""
    if (kind == "samples") != (len(parts) == 2):
        wanted = "two samples" if kind == "samples" else "one labelled collection"
        raise DataError(f"The comparison was of {wanted}. Give the new data in the same form.")
    if kind == "samples":
        return labelling_of(parts, groups)
    [bags] = parts
    labels = _labels_of(bags)
    if is_survival(labels) != (kind == "risk"):
        raise DataError(
            "Only one of the two cohorts is labelled by times to an event. Label both alike."
        )
    if kind == "risk":
        return _by_risk(labels, groups)
    if kind == "number":
        return _by_rank(labels, bags.ids)
    values, codes = np.unique(labels, return_inverse=True)
    places = positions_among(group_names(values).tolist(), names)
    if set(places) != set(range(len(names))):
        raise DataError(
            f"The comparison was of {listing(names)}, and these bags are labelled "
            f"{listing(values)}. Give bags of the same classes, under the same names."
        )
    return Labelling(kind, names, places[codes])


def positions_among(words: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Find each word among some names, or give −1. Case counts only if it tells two apart."""
    exact = {name: i for i, name in enumerate(names)}
    folded = {_folded(name): i for i, name in enumerate(names)}
    return np.array([exact.get(word, folded.get(_folded(word), -1)) for word in words], np.int64)


def names_controls(name: object) -> bool:
    """Tell whether a class has one of the usual names of a study's controls.

    >>> [names_controls(name) for name in ("Healthy donor", "non-responder", "CD", "nodular")]
    [True, True, False, False]
    """
    return bool(_NAME_OF_CONTROLS.fullmatch(re.sub(r"[\W_]+", " ", str(name)).strip().lower()))


def class_of_cases(classes: Sequence[Label] | None, positive: Label | None) -> Label | None:
    """Choose which of two classes to illustrate: the ``positive``, unless that is the controls."""
    cases = [name for name in classes or () if not names_controls(name)]
    return cases[0] if len(classes or ()) == 2 and len(cases) == 1 else positive


def _folded(word: str) -> str:
    return word.strip().casefold().removesuffix(".0")


def _labels_of(bags: Distributions) -> np.ndarray:
    if bags.labels is None:
        raise DataError(
            "There is nothing to compare these with. Give a second sample, or labels (label=, "
            "--label). To look at bags without labels, use bag_map."
        )
    return bags.labels if is_survival(bags.labels) else single_output(bags.labels)


def _stated_order(bags: Distributions, values: np.ndarray) -> np.ndarray | None:
    """Sort the positions of the distinct labels as their ordered categorical did, if one did."""
    places = positions_among(group_names(values).tolist(), bags.table.label_order)
    # The labels may have been replaced since.
    return np.argsort(places) if (places >= 0).all() else None


def _by_rank(labels: np.ndarray, ids: np.ndarray) -> Labelling:
    numbers = pd.Series(numeric_labels(labels, ids))
    if numbers.nunique() < 2:
        raise DataError(f"Every label is {numbers[0]:g}. A comparison needs two or more.")
    ranks = (numbers.rank().to_numpy() - 0.5) / len(numbers)
    return Labelling("number", _HALVES, (ranks > 0.5).astype(np.int64), ranks)


def _by_risk(labels: np.ndarray, groups: np.ndarray) -> Labelling:
    """Score the bags as the log-rank test does. A subject with several bags is at risk once."""
    scores = log_rank_scores(labels, 1 / np.bincount(groups)[groups])
    if np.ptp(scores) < 1e-9:
        raise DataError(
            "No bag had its event while another was still followed, so risks cannot be compared. "
            "Check the columns of times and events."
        )
    # Where most scores tie at the top, the median would leave the second side empty.
    middle = min(np.median(scores), scores[scores < scores.max()].max())
    return Labelling("risk", _RISK_HALVES, (scores > middle).astype(int), scores - middle + 0.5)
