"""Predictions as a table in which every score says which class it points to."""

from typing import Any

import numpy as np
import pandas as pd

from kmedist.errors import OptionError, listing


def positive_class(classes: np.ndarray, wanted: Any) -> Any:
    """Of two classes, the one that high scores should point to. With more, None."""
    names = classes.tolist()
    if wanted is None:
        return names[1] if len(names) == 2 else None
    if len(names) != 2:
        raise OptionError(f"A positive class applies to two classes only, and there are {len(names)}. Leave it out.")
    for name in names:
        if name == wanted or str(name) == str(wanted):
            return name
    raise OptionError(f"The positive class {wanted!r} is not one of the classes, {listing(names)}.")


def prediction_table(
    ids: np.ndarray, classes: np.ndarray, predicted: np.ndarray, scores: np.ndarray, positive: Any
) -> pd.DataFrame:
    if scores.ndim == 1:
        columns = {f"score_{positive}": scores if positive == classes[1] else -scores}
    else:
        columns = {f"score_{name}": column for name, column in zip(classes, scores.T, strict=True)}
    return pd.DataFrame({"id": ids, "prediction": predicted, **columns})
