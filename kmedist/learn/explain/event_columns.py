"""What each column of events adds to a score, found by putting one typical value in its place.

Rows cannot be exchanged between bags here, since their number and their order are the point. Those
are the time column's part: the score that is left when every other column is typical.
"""

import numpy as np
import pandas as pd

from kmedist.data.events import Events
from kmedist.data.preprocessing import TABLE
from kmedist.data.spelling import word_codes
from kmedist.learn.fit import Fit
from kmedist.learn.outcomes.anomalies import AnomalyCalibration

_ROWS_PER_ENTITY = 8
_TRIMMED_SHARE = 0.02


def event_changes(fit: Fit, events: Events) -> tuple[np.ndarray, list[str | int]]:
    """Compute what the bags lose without each column, and what typical ones gain with it.

    Return those as (2, bags, columns, machines), and the columns' names.
    """
    preprocessor = events.preprocessor
    assert preprocessor.timing is not None
    time = preprocessor.timing.column
    names = [name for name in preprocessor.columns if name not in (time, TABLE)]
    # A word that is no category stands for the usual, rare one.
    other_word = float(word_codes([TABLE])[0])
    typical = {name: np.array([preprocessor.means.get(name, other_word)]) for name in names}
    if isinstance(fit.calibration, AnomalyCalibration):
        # A column that never varies would itself be an anomaly.
        typical |= _usual_values(events)

    def scores_without(left_out: list[str]) -> np.ndarray:
        return fit.point_scores(events.with_stand_ins({name: typical[name] for name in left_out}))

    whole = scores_without([])
    of_times = scores_without(names)
    losses = [whole - scores_without([name]) for name in names]
    gains = [
        scores_without([other for other in names if other != name]) - of_times for name in names
    ]
    changes = np.array([[of_times, *losses], [of_times, *gains]], np.float64)
    return changes.transpose(0, 2, 1, 3), [time, *names]


def _usual_values(events: Events) -> dict[str, np.ndarray]:
    """Pool a few values of each column from each entity, without the most extreme numbers."""
    _, columns, owners = events.sampled_columns()
    pools = {}
    for name, column in columns.items():
        rows = pd.DataFrame({"value": column, "owner": owners}).dropna()
        values = (
            rows.sample(frac=1, random_state=0).groupby("owner").head(_ROWS_PER_ENTITY)["value"]
        )
        if name not in events.preprocessor.categories:
            values = values.clip(*values.quantile([_TRIMMED_SHARE, 1 - _TRIMMED_SHARE]))
        if len(values):
            pools[name] = values.to_numpy()
    return pools
