"""Survival labels: each bag's time, and whether its event came then or its follow-up ended.

Bags hold them as one record array with the fields ``event`` and ``time``, as scikit-survival does.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from kmedist.errors import DataError, listing

SURVIVAL = np.dtype([("event", bool), ("time", np.float64)])

_EVENT_WORDS = frozenset(
    {"1", "true", "t", "yes", "y", "event", "dead", "deceased", "died", "death", "expired"}
    | {"relapse", "relapsed", "recurred", "recurrence", "progressed", "progression"}
    | {"failed", "failure", "churned", "observed", "uncensored"}
)
_CENSORED_WORDS = frozenset(
    {"0", "false", "f", "no", "n", "no event", "alive", "living", "survived", "active"}
    | {"censored", "censor", "lost", "lost to follow up", "event free", "disease free"}
    | {"diseasefree", "no relapse", "no recurrence", "no progression"}
)
# A column with such a name may hold 1 for the censored, as CDISC's CNSR does, or for the others.
_NAME_OF_CENSORING = re.compile(r"cens|cnsr|alive|living|survived|free|^survival$", re.IGNORECASE)
_RECODE = "Write 1 where the event happened, and 0 where follow-up ended without it."


def is_survival(labels: np.ndarray | None) -> bool:
    """Tell whether some bags' checked labels are times to an event."""
    return labels is not None and labels.dtype == SURVIVAL


def survival_labels(events: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Join (bags,) events and times that have been checked."""
    labels = np.empty(len(times), SURVIVAL)
    labels["event"] = events
    labels["time"] = times
    return labels


def plain_labels(labels: np.ndarray) -> np.ndarray:
    """Lay survival labels out as (bags, 2) numbers, time and event. Others stay as they are."""
    return np.column_stack([labels["time"], labels["event"]]) if is_survival(labels) else labels


def first_column(labels: np.ndarray) -> np.ndarray:
    """Give the first column of any labels as (bags,). Of survival labels, that is the times."""
    return labels["time"] if is_survival(labels) else labels.reshape(len(labels), -1)[:, 0]


def log_rank_scores(labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Give each bag its martingale residual: its event, less the cumulative hazard at its time.

    The scores are high for early events, and their weighted sum is zero. Their sum over a group
    is the log-rank test's observed less expected.

    >>> log_rank_scores(survival_labels([True, False, True], [1.0, 2.0, 3.0])).round(2)
    array([ 0.67, -0.33, -0.33])
    """
    weights = np.ones(len(labels)) if weights is None else weights
    _, steps = np.unique(labels["time"], return_inverse=True)
    at_risk = np.cumsum(np.bincount(steps, weights)[::-1])[::-1]
    n_events = np.bincount(steps, weights * labels["event"])
    hazards = np.divide(n_events, at_risk, out=np.zeros(len(at_risk)), where=at_risk > 0)
    return labels["event"] - np.cumsum(hazards)[steps]


# Checking what a user gives


def from_records(records: np.ndarray, ids: Any) -> np.ndarray:
    """Check a (bags,) record array of an event and a time, under any names and in either order."""
    names = list(records.dtype.names or ())
    if len(names) != 2:
        raise DataError(
            f"Labels that are records need two fields, an event and a time, not {listing(names)}."
        )
    # scikit-survival puts the event first, so only what cannot be one shows the other order.
    first, second = (pd.unique(records[name]) for name in names)
    is_time_first = first.dtype.kind in "iuf" and (
        second.dtype.kind not in "iuf" or len(first) > max(2, len(second)) or names[0] == "time"
    )
    return from_columns({name: records[name] for name in names}, names[int(is_time_first)], ids)


def from_columns(columns: Mapping[str, np.ndarray], event: str, ids: Any) -> np.ndarray:
    """Check two (bags,) columns, of which ``event`` names one, and the other has the times."""
    events = [name for name in columns if name.casefold() == event.casefold()] or list(columns)[-1:]
    times = [name for name in columns if name != events[0]]
    if len(times) != 1:
        raise DataError(
            f"Beside the event {event!r}, the label must be one other column, which has the times. "
            "Name it alone, as in --label MONTHS --event DIED."
        )
    return survival_labels(
        as_events(columns[events[0]], events[0]), _as_times(columns[times[0]], times[0], ids)
    )


def _as_times(values: np.ndarray, name: str, ids: Any) -> np.ndarray:
    """Check that the column ``name`` holds a length of follow-up for each of the bags ``ids``."""
    if values.dtype.kind not in "iuf":
        raise DataError(
            f"{name!r} should hold times to the event, but has values such as {str(values[0])!r}. "
            "Give each as a number, such as the days since the start of follow-up."
        )
    is_bad = ~np.isfinite(values) | (values < 0)
    if is_bad.any():
        row = int(np.argmax(is_bad))
        raise DataError(
            f"Bag {str(ids[row])!r} has the time {values[row]} in {name!r}. A time to an event is "
            "finite and not negative. Mend it or leave the bag out."
        )
    return values.astype(np.float64)


def as_events(values: np.ndarray, name: str) -> np.ndarray:
    """Read the column ``name`` as True where the event happened, and False where it was censored.

    >>> as_events(np.array(["1:DECEASED", "0:LIVING", "Alive"]), "status").tolist()
    [True, False, False]
    """
    codes, distinct = pd.factorize(values)
    if (codes < 0).any():
        raise DataError(f"The event column {name!r} has gaps. Fill them in or leave the bags out.")
    words = [_spelled(value) for value in distinct.tolist()]
    unknown = [word for word in words if word not in _EVENT_WORDS | _CENSORED_WORDS]
    if unknown:
        raise DataError(
            f"The event column {name!r} holds {listing(sorted(map(str, distinct.tolist())))}, "
            f"which does not say which bags had the event. {_RECODE}"
        )
    are_flags = set(words) <= {"0", "1", "true", "false", "t", "f", "yes", "no", "y", "n"}
    if are_flags and _NAME_OF_CENSORING.search(name):
        raise DataError(
            f"By its name, the event column {name!r} may mark the bags that had no event. "
            f"{_RECODE} Then give it a name such as 'event'."
        )
    return np.array([word in _EVENT_WORDS for word in words], bool)[codes]


def _spelled(value: object) -> str:
    """Spell a value in lower case, with 1.0 as 1. Of cBioPortal's 1:DECEASED, keep the code."""
    word = re.sub(r"[\s_-]+(?=[a-z])", " ", str(value).strip().lower())
    code, _, meaning = word.partition(":")
    if code in ("0", "1") and meaning:
        opposites = _CENSORED_WORDS if code == "1" else _EVENT_WORDS
        return word if meaning.strip() in opposites else code
    return word.removesuffix(".0")
