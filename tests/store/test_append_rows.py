import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.points import file_and_row
from kmedist.store.location import Location
from kmedist.store.stored_array import StoredArray
from tests.reference import assert_close, snapshot

SKIPPED = {"expected_warning": km.KmedistWarning, "match": "Skipped"}


def day(seed, customers, n_rows=3):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(np.repeat(list(customers), n_rows))
    return pd.DataFrame({"customer": ids, "x": rng.random(len(ids)), "y": rng.random(len(ids))})


def append(source, store="s", **options):
    km.read_bags(source, bag="customer", **options).save(store, append=True)


def sizes(store="s"):
    bags = km.load(store)
    return dict(zip(bags.ids, bags.sizes.tolist(), strict=True))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_growing_folder_gives_the_bags_of_all_its_files(cli, monkeypatch):
    monkeypatch.setattr("kmedist.compute.planning.CHUNK_BYTES", 112)
    Path("days").mkdir()
    days = {}
    for i, (customers, n_rows) in enumerate([("bcd", 4), ("abd", 3), ("ac", 1)]):
        rows = day(i, customers, n_rows)
        rows = rows.assign(w=rows.x + 1, note=[f"n{i}{row}" for row in rows.index])
        days[f"days/{i}.csv"] = rows
        rows.assign(**({"kind": rows.customer + "!"} if i < 2 else {})).to_csv(
            f"days/{i}.csv", index=False
        )
        flags = "" if i else "--bag customer --label kind --weight w --keep note"
        result = cli(f"ingest days -o s --append --json {flags}").json
    assert result["n_samples"] == 23
    assert "'days/0.csv', 'days/1.csv'" in str(result["warnings"])
    bags = km.load("s")
    assert bags.ids[-1] == "a"
    assert bags.labels.tolist() == [f"{name}!" for name in bags.ids]
    rows = pd.concat(days, names=["file", "row"]).reset_index()
    rows = rows.set_index("customer").loc[bags.ids]
    assert_close(bags.samples, rows[["x", "y"]].to_numpy())
    assert_close(bags.weights, rows.w / rows.w.groupby("customer").transform("sum"))
    assert np.asarray(bags.kept["note"]).tolist() == rows.note.tolist()
    files, numbers = file_and_row(bags.points.files, np.asarray(bags.gather("source_rows")))
    assert (files.tolist(), numbers.tolist()) == (rows.file.tolist(), (rows.row + 1).tolist())


def test_appending_reads_no_stored_points(cli, monkeypatch):
    for i in range(3):
        day(i, "ab").to_csv(f"{i}.csv", index=False)
    append("0.csv")
    append("1.csv")
    earlier = {part.name for part in km.load("s").stored.lineage}
    read = StoredArray.read

    def spy(array, index=None):
        assert array.generation not in earlier or array.name not in ("samples", "source_rows")
        return read(array, index)

    monkeypatch.setattr(StoredArray, "read", spy)
    assert cli("ingest 2.csv -o s --append --json").json["n_samples"] == 18


def test_stored_rows_are_known_in_any_form():
    first, second = day(0, "ab"), day(1, "bc")
    first.to_csv("first.csv", index=False)
    km.read_bags("first.csv", bag="customer").save("s")
    append(second)
    before = snapshot(Path("s"))
    shutil.copy("first.csv", "copy.csv")
    Path("first.csv").touch()
    second[::-1].to_parquet("second.parquet", index=False)
    for source in ("first.csv", "copy.csv", first, "second.parquet"):
        with pytest.warns(**SKIPPED):
            append(source)
    append(second)
    assert snapshot(Path("s")) == before
    pd.concat([first[:1], day(2, "a")]).to_csv("one_equal_event.csv", index=False)
    append("one_equal_event.csv")
    assert sum(sizes().values()) == 16


def test_an_export_may_be_overwritten_but_not_grow():
    for seed in (0, 1):
        day(seed, "ab").to_csv("export.csv", index=False)
        append("export.csv")
    pd.concat([day(1, "ab"), day(2, "a")]).to_csv("export.csv", index=False)
    with pytest.raises(km.KmedistError, match="100% of its earlier rows"):
        append("export.csv")
    assert sizes() == {"a": 6, "b": 6}


def test_files_that_differ_only_in_a_column_that_is_left_out_both_count(cli):
    for month in ("01", "02"):
        day(0, "ab").assign(date=f"2025-{month}-01").to_csv(f"{month}.csv", index=False)
    cli("ingest 01.csv --bag customer --exclude date -o s")
    pd.read_csv("01.csv", dtype=str).to_csv("01.csv.gz", index=False)
    shutil.copy("01.csv", "misnamed.csv.gz")
    for name in ("02.csv", "01.csv.gz", "misnamed.csv.gz"):
        cli(f"ingest {name} -o s --append")
    assert sizes() == {"a": 6, "b": 6}


@pytest.mark.parametrize("role", ["label", "group", "bag_weight"])
def test_stored_bags_keep_their_fields(role):
    append(day(0, "ab").assign(field=2), **{role: "field"})
    with pytest.raises(km.KmedistError, match=r"Bag 'b' has the .*2.* but .*3"):
        append(day(1, "b").assign(field=3), **{role: "field"})
    with pytest.raises(km.KmedistError, match="new bag 'c' has none"):
        append(day(1, "bc"))
    append(day(1, "b"))
    assert list(map(float, getattr(km.load("s"), f"{role}s"))) == [2, 2]
    assert sizes() == {"a": 3, "b": 6}


def test_meta_takes_the_latest_value():
    days = [
        ("abc", {"tier": ["p", "p", "p"], "age": [1, 2, 3]}),
        ("ab", {"tier": ["q", None]}),
        ("bc", {"age": [2, 9]}),
    ]
    for seed, (customers, meta) in enumerate(days):
        bags = km.read_bags(day(seed, customers).sort_values("customer"), bag="customer")
        bags.with_table(bags.table.with_meta(meta)).save("s", append=True)
    meta = km.load("s").meta
    assert meta.to_dict("list") == {"tier": ["q", "p", "p"], "age": [1, 2, 9]}
    assert meta.age.dtype == np.int64


@pytest.mark.parametrize(
    "summarise",
    [
        lambda bags: bags.thin(2),
        km.Gaussians.from_bags,
        lambda bags: km.squash_bags(bags, 2, fidelity=False),
    ],
)
def test_summaries_do_not_grow(summarise):
    first, second = (summarise(km.read_bags(day(i, "ab"), bag="customer")) for i in (0, 1))
    first.save("s")
    with pytest.raises(km.KmedistError, match="already has the bag"):
        second.save("s", append=True)


def test_bags_that_grew_are_embedded_again():
    append(day(0, "abc", 9))
    first = km.embed(km.load("s"), store="e")
    for seed, customers in enumerate(["bd", "e"], 1):
        append(day(seed, customers, 9))
        expected = km.embed(km.load("s"), like=first)
        for _ in range(2):
            assert_close(km.embed(km.load("s"), store="e").values, expected.values)
    assert len(km.load("e").stored.lineage) == 2


def test_an_append_that_is_killed_at_any_change_loses_nothing_and_resumes(monkeypatch):
    first, second = (km.read_bags(day(i, ids), bag="customer") for i, ids in enumerate(["ab", "b"]))
    first.save("first")
    for chosen in itertools.count(0, 3):
        store = shutil.copytree("first", str(chosen))
        steps = itertools.count()

        def dying(method, steps=steps, chosen=chosen):
            def change(*arguments):
                if next(steps) >= chosen:
                    raise KeyboardInterrupt
                return method(*arguments)

            return change

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            for name in ("write_bytes", "remove", "remove_file"):
                patch.setattr(Location, name, dying(getattr(Location, name)))
            second.save(store, append=True)
            assert chosen > 10
            return
        assert sizes(store) in ({"a": 3, "b": 3}, {"a": 3, "b": 6})
        second.save(store, append=True)
        bags = km.load(store)
        assert sizes(store) == {"a": 3, "b": 6}
        assert_close(bags[bags.ids == "b"].samples[3:], second.samples)
