import datetime
import functools
import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from decimal import Decimal

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import KFold, PredefinedSplit

import kmedist as km
from kmedist.hashing import as_stored_labels, fingerprint
from tests.reference import ROOT


@dataclass(frozen=True)
class Holding(km.Kernel):
    held: object = None
    learnt: float = field(default=0.0, init=False)

    def __call__(self, x, z):
        return x @ z.T


def scaling(factor):
    return lambda x: factor * x


def kernel_class(factor):
    class Local(km.Kernel):
        def __call__(self, x, z):
            return factor * x @ z.T

    return Local


def different_values():
    """Pairs that print alike, and others that JSON would confuse."""
    values = []
    for number in (1, 2):
        long = np.zeros(2000)
        long[1000] = number
        values += [
            km.RBF([1.0] * 6 + [number]),
            km.RBF(1 + number * 1e-9),
            Holding(long),
            pd.Series(long),
            pd.Index(long),
            pd.DataFrame({"a": long}),
            pd.Categorical(long),
            pd.array(long, "Int64"),
            sparse.csr_array(long[None]),
            PredefinedSplit(long),
            KFold(3, shuffle=True, random_state=np.random.RandomState(number)),
            np.array([pd.Series(long), None], object),
            np.ma.masked_array([1.0, 1.0, 1.0], np.arange(3) == number),
            scaling(number),
            functools.cache(scaling(number)),
            functools.partial(np.multiply, long),
            kernel_class(number)(),
            km.RBF(number).diagonal,
            {"a", "b", "c", number},
            {(0, number): 1},
        ]
    time = pd.Timestamp("2020-01-01")
    values += [
        time,
        str(time),
        time + pd.Timedelta(1),
        time.tz_localize("UTC"),
        datetime.date(2020, 1, 1),
    ]
    values += [
        "2020-01-01",
        [5],
        np.array([5], "M8[ns]"),
        np.array([5], "m8[ns]"),
        np.array([5], "m8[Y]"),
    ]
    values += [
        {1: 0},
        {"1": 0},
        Decimal(1),
        "1",
        b"1",
        "b'1'",
        1j,
        pd.NA,
        pd.NaT,
        np.sin,
        np.cos,
        np.longdouble(1),
    ]
    cycle = []
    cycle.append(cycle)
    return [*values, cycle, lambda x: x + 1, lambda x: x - 1]


def identities():
    return [Holding(value).identity() for value in different_values()]


def test_different_values_never_collide():
    assert len(set(identities())) == len(different_values())


def test_equal_values_agree_in_another_process():
    command = [
        sys.executable,
        "-c",
        "from tests.test_hashing import identities; print(*identities())",
    ]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True
    )
    assert done.stdout.split() == identities(), done.stderr


def test_a_frames_inner_layout_does_not_count():
    grown = pd.DataFrame({"a": [1.0]})
    grown["b"] = 2.0
    assert fingerprint(grown) == fingerprint(pd.DataFrame([[1.0, 2.0]], columns=["a", "b"]))


def test_a_field_that_fitting_sets_counts():
    fitted = Holding()
    object.__setattr__(fitted, "learnt", 2.0)
    assert fitted.identity() != Holding().identity()
    assert Holding().is_compatible(fitted)


@pytest.mark.parametrize(
    "value", [threading.Lock(), object(), (i for i in ()), da.ones(3)], ids=type
)
def test_what_cannot_be_identified_is_refused(value):
    with pytest.raises(km.KmedistError, match=r"kernel Holding.*cannot be identified"):
        Holding([value]).identity()


def test_the_fingerprints_that_stores_hold_stand():
    plain = {"b": [1, 2.5, None, True], "a": ("x", np.float32(0.5))}
    arrays = (np.arange(6.0).reshape(2, 3), np.array(["p", "q"], object), np.array(["r"]))
    assert fingerprint(plain, *arrays) == "1c2f7ba8c5ea583bfa789a25b06098d7"
    kernels = (km.RBF([1.0, 2.0]), km.Matern(nu=2.5), km.Linear(), km.Polynomial(3))
    assert (
        fingerprint([kernel.identity() for kernel in kernels]) == "0e6acdd61dbd6b09dbb1dfd0e071d991"
    )
    assert as_stored_labels(np.array(["2020-01-01"], "M8[D]")) == ["2020-01-01"]
