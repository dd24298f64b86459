"""Saving a comparison, confirming it on a second cohort, and resuming it."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from benchmarks import within as study
from benchmarks.contrasts import followed, graded, two_classes
from benchmarks.event_drift import month
from kmedist.compute import planning
from kmedist.errors import DataError
from kmedist.store import checkpoints
from kmedist.store.generation import open_store
from tests.comparison.test_within import cells, read

ARCHIVE = Path(__file__).with_name("format-3-comparison.zip")
TABLES = ("columns", "regions", "composition", "within", "contrasts")


def with_blasts(seed, shift=1.5, share=0.15):
    """The ill also have a population of blasts."""
    frame = cells(seed, shift)
    chance = np.random.default_rng([seed, 1]).random(len(frame))
    is_blast = chance < np.where(frame["status"] == "ill", share, 0.01)
    frame.loc[is_blast, "b"] += 8
    frame.loc[is_blast, "type"] = "blast"
    return frame


@pytest.fixture(scope="module")
def result():
    return km.compare(read(with_blasts(0)), within="type", n_permutations=199)


def reloaded(result, folder):
    result.save(folder / "found.zarr")
    return km.load(folder / "found.zarr")


def test_a_loaded_comparison_says_and_does_the_same(result, tmp_path):
    loaded = reloaded(result, tmp_path)
    assert repr(loaded) == repr(result)
    for name in TABLES:
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(result, name))
    new = with_blasts(1)
    pd.testing.assert_frame_equal(loaded.assign(new), result.assign(new))
    assert repr(loaded.confirm(new)) == repr(result.confirm(read(new)))
    with pytest.raises(DataError, match="holds no points"):
        km.plot.region_map(loaded)


def test_events_and_tables_with_text_are_saved_and_confirmed(tmp_path):
    def months(seed):
        second = month(seed + 1, "2024-04-01", n=60)
        second.loc[::3, "kind"] = "app"
        return month(seed, n=60), second

    def as_events(frames):
        return [km.read_bags(rows, bag="customer", time="when") for rows in frames]

    def as_tables(frames):
        return [rows[["amount", "kind"]] for rows in frames]

    for form in (as_events, as_tables):
        result = km.compare(*form(months(0)), n_permutations=39)
        loaded = reloaded(result, tmp_path / form.__name__)
        new = form(months(2))
        pd.testing.assert_frame_equal(loaded.assign(new[1]), result.assign(new[1]))
        [first, *_] = loaded.confirm(*new, n_permutations=39).regions.itertuples()
        assert (first.rule, first.confirmed, first.share_first) == ("kind is 'app'", True, 0)


def test_a_store_holds_no_row_and_no_id(tmp_path):
    # In wide data, k-means leaves many rows in clusters of their own.
    points = np.random.default_rng(0).standard_t(2, (12, 30, 70))
    points[6:, :10, :20] += 9
    ids = [f"patient{i}" for i in range(12)]
    bags = km.Bags.from_arrays(points, labels=np.arange(12) // 6, ids=ids)
    result = km.compare(bags, n_permutations=99)
    loaded = reloaded(result, tmp_path)
    assert loaded.assign(bags)["region"].equals(result.assign(bags)["region"])
    coding = loaded.atlas.coding
    rows = coding.coordinates(coding.codes(bags.samples))
    for partition in loaded.atlas.microclusters.partitions:
        gaps = np.abs(partition._places(rows)[:, None] - partition.centres).max(axis=2)
        assert gaps.min() > 0.05
    stored = open_store(tmp_path / "found.zarr")
    texts = [str(array.read().tolist()) for array in stored.arrays.values()]
    assert "patient" not in json.dumps(stored.attributes) + "".join(texts)


def test_only_the_findings_that_recur_are_confirmed(result):
    assert result.composition["category"][0] == "blast"
    without_blasts = result.confirm(read(with_blasts(1, share=0.01)))
    assert not without_blasts.regions["confirmed"][0]
    assert without_blasts.within["confirmed"].tolist() == [True, True]
    reversed_shift = result.confirm(read(with_blasts(1, shift=-1.5)))
    assert reversed_shift.regions["confirmed"][0]
    assert reversed_shift.within["pvalue"].tolist() == [1, 1]


def test_confirmed_shares_are_those_of_the_unchanged_regions(result):
    new = with_blasts(1)
    confirmed = result.confirm(new[new["type"] != "B"])
    is_inside = result.assign(new[new["type"] != "B"])["region"] == 1
    shares = is_inside.groupby([new["status"], new["donor"]]).mean()
    assert confirmed.regions["share_ill"][0] == pytest.approx(shares["ill"].mean())
    within = confirmed.within.set_index("category")
    means = new[new["type"] == "T"].groupby(["status", "donor"])["a"].mean()
    assert within["value"]["T"] == pytest.approx(means["ill"].mean())
    assert np.isnan(within["pvalue"]["B"])
    assert "cannot be told" in repr(confirmed)


@pytest.mark.parametrize(
    "draw", [lambda seed: graded(seed, [0.02, 0.05, 0.1, 0.2]), lambda seed: followed(seed, 4)]
)
def test_grades_and_risks_are_confirmed(draw):
    assert km.compare(draw(0), n_permutations=99).confirm(draw(1)).regions["confirmed"][0]


def test_findings_within_types_are_confirmed_without_any_region():
    first, second = (study.read_pairs(study.paired_cohort(s, 0.7, n_markers=2)) for s in (0, 1))
    result = km.compare(first, within="type", n_permutations=199)
    assert result.regions.empty
    assert result.confirm(second).within["confirmed"].tolist() == [True]


def test_confirming_holds_its_level():
    first = km.compare(two_classes(100, 0.12), n_permutations=99)
    tables = [first.confirm(two_classes(s, 0.03), n_permutations=99).regions for s in range(40)]
    assert sum(table["confirmed"].any() for table in tables) <= 5


def test_what_cannot_confirm_is_refused(result, tmp_path):
    new = with_blasts(1)
    first = with_blasts(0)
    overlapping = pd.concat([new, first[first["donor"] == "d0_3"].assign(donor="renamed")])
    with pytest.raises(DataError, match=r"1 of these bags, such as 'renamed', were in the"):
        reloaded(result, tmp_path).confirm(overlapping)
    with pytest.raises(DataError, match="same classes"):
        result.confirm(new.replace({"ill": "sick"}))
    with pytest.raises(DataError, match="one labelled collection"):
        result.confirm(read(new), read(with_blasts(2)))
    with pytest.raises(DataError, match="nothing to confirm"):
        km.compare(two_classes(0, 0.03), n_permutations=39).confirm(two_classes(1, 0.03))


def test_the_command_saves_and_confirms(cli):
    with_blasts(0).to_csv("first.csv", index=False)
    with_blasts(1).to_csv("second.csv", index=False)
    command = "compare first.csv --bag donor --label status --within type --save found.zarr"
    regions = cli(f"{command} --n-permutations 99 --json").json["regions"]
    assert cli("info found.zarr --json").json["regions"] == regions
    assert "overwrite" in cli(f"{command} --n-permutations 39", status=2).err
    confirmed = cli("compare second.csv --confirm found.zarr -o cells.csv --json").json
    assert confirmed["regions"][0]["rule"] == regions[0]["rule"]
    assert confirmed["regions"][0]["confirmed"]
    assert set(pd.read_csv("cells.csv").query("region == 1")["type"]) == {"blast"}
    assert "--within" in cli("compare second.csv --confirm found.zarr --within a", status=2).err
    assert "holds a comparison" in cli("compare found.zarr --label status", status=2).err


@pytest.mark.parametrize(
    ("output", "n_written", "message"),
    [
        ("--save found", 1, "Resumed a sum"),
        ("--report r.html", 6, "Resumed a sum"),
        ("-o p.csv", 12, "Resumed: "),
    ],
)
def test_a_comparison_resumes_each_of_its_passes(cli, monkeypatch, output, n_written, message):
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoints, "_BLOCKS_PER_THREAD", 2)
    monkeypatch.setattr(planning.Resources, "current", lambda: planning.Resources(1, 2**30, True))
    monkeypatch.setattr(planning, "_MIN_CHUNK_ROWS", 100)
    monkeypatch.setattr("kmedist.report.page.Page.draw", lambda *_: None)
    read(with_blasts(0)).save("bags")
    command = "compare bags --within type --n-permutations 39 --json"
    expected = cli(command).json
    write = checkpoints.Checkpoint._write
    written = []

    def interrupting(checkpoint, file, values):
        write(checkpoint, file, values)
        written.append(file)
        if len(written) == n_written:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Checkpoint, "_write", interrupting)
    cli(f"{command} {output}", status=130)
    resumed = cli(f"{command} {output}")
    assert message in resumed.err
    assert {key: resumed.json[key] for key in TABLES} == {key: expected[key] for key in TABLES}
    n_resumed = len(written)
    cli(f"{command} -o whole.csv")
    assert len(written) == 2 * n_resumed, "some blocks were computed twice"
    assert not list(Path().glob(".*unfinished"))


def test_a_comparison_of_format_3_opens_with_its_values(cli):
    # An archive that was made again would no longer show that users' stores can be opened.
    assert (
        hashlib.sha256(ARCHIVE.read_bytes()).hexdigest()[:32] == "8439c89f65278c1947ee9a407e9cfd5a"
    )
    shutil.unpack_archive(ARCHIVE)
    for name, expected in json.loads(Path("expected.json").read_text()).items():
        loaded = km.load(f"{name}.zarr")
        for table in TABLES:
            assert cli(f"info {name}.zarr --json").json[table] == expected[table]
        assert loaded.assign(f"{name}.parquet")["region"].tolist() == expected["assigned"]
        assert loaded.confirm(f"{name}.parquet").regions["confirmed"][0]
