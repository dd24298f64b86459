"""A covariate's words and dates."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.covariate_coding import Covariate

DAYS = pd.Timestamp("2023-02-22") + pd.to_timedelta(np.arange(20) * 9, unit="D")


def values(covariate, words):
    return covariate.values_of(pd.Series(words), np.arange(len(words))).tolist()


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y %H:%M", "%d %b %Y", "%Y/%m/%d"]
)
def test_written_dates_are_read_and_their_order_is_kept(form):
    exact = Covariate.fit("seen", pd.Series(DAYS), False)
    written = Covariate(**Covariate.fit("seen", pd.Series(DAYS.strftime(form)), False).to_json())
    assert values(written, DAYS.strftime(form)) == values(exact, DAYS)
    # Alone, this date could be either way round.
    day = pd.Timestamp("2023-04-03")
    assert values(written, [day.strftime(form)]) == values(exact, [day])
    assert "day_order" not in exact.to_json()


@pytest.mark.parametrize(
    "words", [["02/03/2020", "04/05/2020"], ["22/02/2023", "02/22/2023"], ["22/02/23"]]
)
def test_dates_in_doubt_are_refused(words):
    with pytest.raises(km.KmedistError, match="two ways.*YYYY-MM-DD"):
        Covariate.fit("seen", pd.Series(words), False)


def test_a_stray_word_among_dates_is_named():
    with pytest.raises(km.KmedistError, match="holds dates, but also 'soon'"):
        Covariate.fit("seen", pd.Series([*DAYS.strftime("%d/%m/%Y"), "soon"]), False)


def test_times_in_several_zones_are_on_one_clock():
    seen = Covariate.fit("seen", pd.Series(DAYS), False)
    first, second = values(seen, ["2023-03-01T12:00+02:00", "2023-03-01T10:00Z"])
    assert first == second


def test_levels_have_one_spelling():
    sex = Covariate.fit("sex", pd.Series(["male", "male", "Male ", "female", None]), False)
    assert sex.levels == ["", "female", "male"]
    assert values(sex, ["FEMALE", "Male", "NA"]) == [1, 2, 0]
    # A stored model that told two spellings apart still does.
    assert values(Covariate("sex", levels=["Male", "male"]), ["male", "Male"]) == [1, 0]
