"""Facts about entities, such as a customer's plan, as they were known at each bag's cut-off."""

import numpy as np
import pandas as pd

from kmedist.data.bag_table import whole_numbers
from kmedist.data.bags import Bags
from kmedist.data.event_log import last_known
from kmedist.data.spelling import word_codes


def facts_as_of(log: Bags, entities: np.ndarray, cutoffs: np.ndarray | None) -> pd.DataFrame:
    """Give each bag its entity's ``meta``, but nothing that only rows after its cut-off say.

    A fact that is among the log's columns takes its last value before the cut-off. Any other is
    known from the entity's first row on.
    """
    assert log.recipe is not None
    assert log.columns is not None
    facts = log.meta.reindex(entities).reset_index(drop=True)
    names = [name for name in facts if name not in (log.recipe.get("bag") or "").split(",")]
    logged = [name for name in names if name in log.columns]
    if not logged and (cutoffs is None or not names):
        return facts
    time = log.recipe["time"]
    stops = np.full(len(entities), np.inf) if cutoffs is None else cutoffs
    known = last_known(log, time, [time, *logged], entities, stops)
    facts[names] = facts[names].mask(pd.Series(np.isnan(known[:, 0])), axis=0)
    for name, values in zip(logged, known.T[1:], strict=True):
        facts[name] = _decoded(values, log.meta[name], log.recipe["coded"].get(name))
    return facts


def _decoded(values: np.ndarray, stored: pd.Series, words: list[str] | None) -> pd.Series:
    """Give a log's values the form that the ``stored`` facts have. Text has ``words``."""
    forms = stored.dropna().unique().tolist()
    if words is None:
        codes = pd.to_numeric(pd.Series(forms, dtype=object), errors="coerce").astype(float)
        forms += pd.unique(values[~np.isnan(values)]).tolist()
        codes = np.append(codes, forms[len(codes) :])
    else:
        forms += words
        codes = word_codes(map(str, forms))
    by_code = pd.Series(forms, codes, object)
    decoded = by_code[~by_code.index.duplicated() & by_code.index.notna()].reindex(values)
    return pd.Series(whole_numbers(decoded.infer_objects().to_numpy()))
