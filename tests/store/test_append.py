import pickle
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.parts import merged_parts
from kmedist.store.generation import open_for_appending
from kmedist.store.location import Location
from kmedist.store.writer import StoreWriter
from tests.reference import assert_close, chunk_files, long_table, snapshot, spread_bags

BAGS = spread_bags(0, 12, ids=list("abcdefghijkl"))


def generations(store):
    return {name: content for name, content in snapshot(store).items() if name != "zarr.json"}


def test_only_new_bags_are_written_and_embedded(tmp_path):
    bags, embedded = tmp_path / "bags", tmp_path / "embeddings"
    BAGS[:6].save(bags, append=True)
    first = km.embed(km.load(bags), store=embedded)
    before = generations(bags) | generations(embedded)
    for rows in (slice(6, 9), slice(9, 12), slice(9, 12), slice(6, 9)):
        BAGS[rows].save(bags, append=True)
        result = km.embed(km.load(bags), store=embedded)
    assert before.items() <= (generations(bags) | generations(embedded)).items()
    assert [len(part.arrays["ids"].read()) for part in result.stored.lineage] == [6, 3, 3]
    np.testing.assert_array_equal(km.load(bags).samples, BAGS.samples)
    assert result.labels.tolist() == BAGS.labels.tolist()
    assert_close(km.load(embedded).values, km.embed(BAGS, like=first).values)
    with pytest.raises(km.KmedistError, match="different job"):
        km.embed(km.load(bags), store=embedded, kernel="laplacian")


def test_appending_from_files_repeats_no_flag(cli):
    table = long_table(BAGS)
    table[:240].to_csv("old.csv", index=False)
    table[240:].iloc[:, ::-1].to_csv("new.csv", index=False)
    for command in ("ingest", "embed"):
        cli(f"{command} old.csv --bag bag --label label --transform arcsinh:2 -o {command}")
        assert cli(f"{command} new.csv -o {command} --append --json").json["label_counts"] == {
            "narrow": 6,
            "wide": 6,
        }
    bags, embeddings = km.load("ingest"), km.load("embed")
    assert_close(bags.samples, np.arcsinh(BAGS.samples / 2))
    assert_close(embeddings.values, km.embed(bags, like=embeddings).values)
    assert np.asarray(bags.gather("source_rows")).tolist() == list(range(480))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (BAGS[5:], "already has the bag 'f'"),
        (km.Bags.from_arrays([BAGS[0]], ids=["z"]), "no labels"),
        (km.Bags([[1.0]], [0, 1], ids=["z"], labels=["p"]), "columns"),
        (km.Bags([[1.0, 2.0]], [0, 1], ids=["z"], labels=["p"], weights=[1]), "weights"),
        (km.Gaussians([[1.0, 2.0]], [1.0]), "holds bags"),
    ],
)
def test_bags_that_do_not_fit_leave_the_store_alone(tmp_path, new, message):
    BAGS[:6].save(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(km.KmedistError, match=message):
        new.save(tmp_path, append=True)
    assert snapshot(tmp_path) == before


def test_a_failed_or_damaged_append_is_mended_by_running_it_again(tmp_path, monkeypatch):
    BAGS[:6].save(tmp_path)
    old = chunk_files(tmp_path, "samples")
    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "commit", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            BAGS[6:].save(tmp_path, append=True)
    assert len(km.load(tmp_path)) == 6
    BAGS[6:].save(tmp_path, append=True)
    (set(chunk_files(tmp_path, "samples")) - set(old)).pop().unlink()
    with pytest.raises(km.KmedistError, match="damaged"):
        km.load(tmp_path)
    BAGS[6:].save(tmp_path, append=True)
    np.testing.assert_array_equal(km.load(tmp_path).samples, BAGS.samples)


def test_an_append_opens_few_of_the_earlier_parts(tmp_path, monkeypatch):
    bags = spread_bags(0, 18, ids=[f"b{i}" for i in range(18)], meta={"age": np.arange(18) / 3})
    for row in range(17):
        bags[row : row + 1].save(tmp_path, append=True)
    touched = set()
    for name in ("filesystem", "zarr_store"):

        def spy(location, *arguments, method=getattr(Location, name), **options):  # noqa: B008
            touched.update(re.findall(r"g[0-9a-f]{32}", location.url))
            return method(location, *arguments, **options)

        monkeypatch.setattr(Location, name, spy)
    bags[17:].save(tmp_path, append=True)
    assert len(touched) == 2
    indexed = km.Bags.from_store(open_for_appending(tmp_path))
    assert indexed.fingerprint() == km.load(tmp_path).fingerprint()
    assert indexed.table.fingerprint() == bags.table.fingerprint()
    np.testing.assert_array_equal(indexed.samples, bags.samples)


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])]
)
def test_an_append_needs_no_index(tmp_path, harm):
    for row in range(3):
        BAGS[row : row + 1].save(tmp_path, append=True)
    indexes = list(tmp_path.rglob("bases.json.gz"))
    assert len(indexes) == 2
    for index in indexes:
        harm(index)
    with pytest.raises(km.KmedistError, match="already has the bag 'a'"):
        BAGS[[0, 5]].save(tmp_path, append=True)
    BAGS[3:].save(tmp_path, append=True)
    np.testing.assert_array_equal(km.load(tmp_path).samples, BAGS.samples)


def test_runs_of_parts_open_as_the_bags_that_were_saved(tmp_path):
    sites = ["p"] * 3 + ["q"] * 3
    for row, site in enumerate(sites):
        meta = pd.DataFrame({"site": pd.Categorical([site] * 2), "age": [row, row + 0.5]})
        arrays = [BAGS[2 * row], BAGS[2 * row + 1][: row + 1]]
        km.Bags.from_arrays(arrays, meta=meta).save(tmp_path, append=True)
    loaded = km.load(tmp_path)
    assert len(merged_parts(loaded.stored)) == 3
    assert loaded.meta.site.tolist() == np.repeat(sites, 2).tolist()
    assert loaded.meta.age.tolist() == (np.arange(12) / 2).tolist()
    for row in range(6):
        np.testing.assert_array_equal(loaded[2 * row + 1], BAGS[2 * row + 1][: row + 1])
    assert np.asarray(loaded.gather("source_rows")).tolist() == list(range(loaded.sizes.sum()))


def test_a_long_chain_of_parts_can_be_pickled(tmp_path):
    BAGS.save(tmp_path)
    chain = first = open_for_appending(tmp_path)
    for day in range(1000):
        chain = replace(first, name=str(day), base=chain)
    assert pickle.loads(pickle.dumps(chain)).lineage == chain.lineage
