"""The steps against pandas, and converting preprocessed rows against preprocessing them afresh."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.conversion import Conversion, require_alike
from kmedist.data.preprocessing import Impute, OneHot, Preprocessor, TextColumn, Transform

FRAME = pd.DataFrame({"x": [0.0, np.nan, 7.0, 3.0], "tint": ["red", "blue", None, "green"]})
FITTED = Preprocessor(
    ("tint", "x"),
    (Transform("x", "arcsinh:2"), Impute("x", 0.5), OneHot("tint", ("red", "teal", "blue"))),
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
    steps = (Impute("x", 10 / 3, n_filled=1), OneHot("tint", ("blue", "green", "red")))
    current = Preprocessor(("tint", "x"), steps)
    with pytest.warns(km.KmedistWarning, match="'green'"):
        conversion = Conversion.between(current, FITTED)
    np.testing.assert_array_equal(conversion.apply(preprocess(current)), preprocess(FITTED))
    require_alike(conversion.result, FITTED)
    assert Conversion.between(conversion.result, FITTED) is None


def test_gaps_that_were_not_counted_are_warned_of():
    current = Preprocessor(("x",), (Impute("x", 1.0, n_filled=None),))
    with pytest.warns(km.KmedistWarning, match="Any gaps in 'x'"):
        require_alike(current, Preprocessor(("x",), (Impute("x", 2.0),)))


def test_converting_respells_categories_and_pools_rare_ones():
    current = Preprocessor(("tint",), (OneHot("tint", ("blue", "green", "red")),))
    wanted = Preprocessor(("tint",), (OneHot.pooling("tint", ["RED", "teal"]),))
    converted = Conversion.between(current, wanted).apply(preprocess(current))
    assert converted.tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1]]
    np.testing.assert_array_equal(converted, preprocess(wanted))
