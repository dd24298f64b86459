"""The steps against pandas, and converting preprocessed rows against preprocessing them afresh."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.preprocessing import Conversion, Preprocessor, TextColumn, require_alike

FRAME = pd.DataFrame({"x": [0.0, np.nan, 7.0, 3.0], "tint": ["red", "blue", None, "green"]})
FITTED = Preprocessor.of(
    ["tint", "x"],
    transforms={"x": "arcsinh:2"},
    means={"x": 0.5},
    categories={"tint": ["red", "teal", "blue"]},
)


def preprocess(preprocessor):
    codes, words = pd.factorize(FRAME.tint)
    inputs = {"x": FRAME.x.to_numpy(), "tint": TextColumn(list(words), codes)}
    return preprocessor.apply(inputs, len(FRAME), np.float64)


def test_steps_agree_with_pandas():
    expected = pd.DataFrame(
        {f"tint={word}": FRAME.tint == word for word in ("red", "teal", "blue")}
    )
    expected["x"] = np.arcsinh(FRAME.x / 2).fillna(0.5)
    assert FITTED.output_columns == tuple(expected.columns)
    np.testing.assert_array_equal(preprocess(FITTED), expected.to_numpy(float))


def test_converting_is_preprocessing_afresh():
    current = Preprocessor.of(
        ["tint", "x"],
        means={"x": 10 / 3},
        categories={"tint": ["blue", "green", "red"]},
        n_filled={"x": 1},
    )
    with pytest.warns(km.KmedistWarning, match="'green'"):
        conversion = Conversion.between(current, FITTED)
    np.testing.assert_array_equal(conversion.apply(preprocess(current)), preprocess(FITTED))
    require_alike(conversion.result, FITTED)
    assert Conversion.between(conversion.result, FITTED) is None


def test_gaps_that_were_not_counted_are_warned_of():
    current = Preprocessor.of(["x"], means={"x": 1.0}, n_filled={"x": None})
    with pytest.warns(km.KmedistWarning, match="Any gaps in 'x'"):
        require_alike(current, Preprocessor.of(["x"], means={"x": 2.0}))
