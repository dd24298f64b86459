"""The types that databases and pandas export read alike from a frame and from Parquet."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import kmedist as km

X = np.sin(np.arange(12))
UUIDS = [uuid.UUID(int=5), uuid.uuid5(uuid.NAMESPACE_OID, "a"), uuid.UUID(int=2**127 + 1)]
UUID_BYTES = [key.bytes for key in UUIDS]
UUID_TEXT = list(map(str, UUIDS))
MONTHS = pd.period_range("2024-01", periods=3, freq="M")
LONG = [10**17 + i for i in range(3)]


@pytest.fixture(params=["frame", "parquet"])
def source(request, tmp_path):
    def source(table):
        if request.param == "frame":
            return table
        if isinstance(table, pd.DataFrame):
            table.to_parquet(tmp_path / "a.parquet", row_group_size=5)
        else:
            parquet.write_table(table, tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return source


def with_keys(keys):
    if isinstance(keys, pa.Array):
        return pa.table({"id": keys.take(np.repeat(range(3), 4)), "x": X})
    return pd.DataFrame({"id": keys.repeat(4), "x": X})


KEYS = {
    "16 bytes": (pa.array(UUID_BYTES, pa.binary(16)), UUID_TEXT),
    "bytes that are UUIDs": (pa.array(UUID_BYTES), UUID_TEXT),
    "hashes": (pa.array([b"\xff\1", b"\xfe\2", b"\0\3"], pa.binary(2)), ["ff01", "fe02", "0003"]),
    "bytes that are text": (pa.array([b"a", b"bb", "é".encode()]), ["a", "bb", "é"]),
    "long decimals": (pa.array(LONG, pa.decimal128(38, 0)), list(map(str, LONG))),
    "long decimals with a scale": (pa.array(LONG, pa.decimal128(38, 9)), list(map(str, LONG))),
    "longer decimals": (
        pa.array([10**30 + i for i in range(3)], pa.decimal128(38, 0)),
        [str(10**30 + i) for i in range(3)],
    ),
    "periods": (MONTHS, ["2024-01", "2024-02", "2024-03"]),
    "quarters": (pd.period_range("2024", periods=3, freq="Q"), ["2024Q1", "2024Q2", "2024Q3"]),
    "intervals": (pd.interval_range(0, 3), ["(0, 1]", "(1, 2]", "(2, 3]"]),
}


@pytest.mark.parametrize("kind", KEYS)
def test_keys_become_their_usual_text(source, kind):
    keys, expected = KEYS[kind]
    bags = km.read_bags(source(with_keys(keys)), bag="id")
    assert (bags.ids.tolist(), bags.samples[:, 0].tolist()) == (expected, X.tolist())


def test_uuid_objects_match_a_label_table_of_text():
    labels = pd.DataFrame({"id": UUID_TEXT, "y": [0, 1, 0]})
    bags = km.read_bags(with_keys(pd.Index(UUIDS)), bag="id", label_table=labels, label="y")
    assert (bags.ids.tolist(), bags.labels.tolist()) == (UUID_TEXT, [0, 1, 0])


def test_decimals_and_durations_are_numbers(source):
    prices = [Decimal(i * 7 % 5) / 4 for i in range(12)]
    hours = np.arange(12) * 5 % 7
    frame = with_keys(MONTHS).assign(price=prices, wait=pd.to_timedelta(hours, "h"))
    assert km.read_bags(source(frame), bag="id").columns == ("x", "price")
    bags = km.read_bags(source(frame), bag="id", columns="price,wait")
    np.testing.assert_allclose(bags.samples, np.c_[np.array(prices, float), 3600 * hours])


def test_the_types_of_polars():
    frame = pl.DataFrame(
        {
            "id": pl.Series(UUID_BYTES * 4),
            "price": pl.Series([Decimal(i * 7 % 5) / 4 for i in range(12)]),
            "wait": [datetime.timedelta(seconds=i * 5 % 7) for i in range(12)],
        }
    )
    bags = km.read_bags(frame, bag="id", columns="price,wait")
    assert (bags.ids.tolist(), bags[1][0].tolist()) == (UUID_TEXT, [0.5, 5])


def test_sparse_and_half_precision_columns():
    frame = with_keys(MONTHS).assign(half=X.astype("f2"), few=pd.arrays.SparseArray(X.round()))
    np.testing.assert_array_equal(
        km.read_bags(frame, bag="id").samples, np.c_[X, X.astype("f2"), X.round()]
    )


def test_far_dates_of_spark_do_not_wrap_round(tmp_path):
    days = [datetime.datetime(year, 12, 31) for year in (1500, 2024, 9999)]
    table = with_keys(pa.array(days, pa.timestamp("us")))
    parquet.write_table(table, tmp_path / "a.parquet", flavor="spark", store_schema=False)
    ids = km.read_bags(tmp_path / "a.parquet", window="id:1D").ids
    assert ids.tolist() == ["1500-12-31", "2024-12-31", "9999-12-31"]


def test_a_named_range_index_is_a_column_but_no_measurement(source, small_parts):
    x = np.sin(np.arange(3000))
    frame = pd.DataFrame({"x": x}, pd.RangeIndex(9000, 0, -3, name="row"))
    assert km.read_table(source(frame)).columns == ("x",)
    np.testing.assert_array_equal(
        km.read_table(source(frame), columns="row").values.T, [frame.index]
    )


def test_a_page_that_fails_its_checksum_is_refused(tmp_path):
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"x": X}), path, write_page_checksum=True, compression="none")
    content = bytearray(path.read_bytes())
    content[content.index(X[6].tobytes()) + 7] ^= 1
    path.write_bytes(content)
    with pytest.raises(km.KmedistError, match="a.parquet as Parquet.*checksum"):
        km.read_table(path)


def test_far_dates_may_be_written_day_first(read):
    written = ["31/12/9999", "29/02/1600", "01/02/2020 10:30:00.1234"]
    bags = read("id,to\n" + "".join(f"a,{date}\n" for date in written), dates="to")
    expected = np.array(["9999-12-31", "1600-02-29", "2020-02-01"], "datetime64[D]")
    np.testing.assert_array_equal(np.floor(bags.samples[:, 0]), expected.astype(float))
