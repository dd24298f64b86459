"""`predict` and `evaluate` go on from where they were stopped."""

import json
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.cli.commands import predicting
from kmedist.cli.tables import write_table_parts
from kmedist.compute import planning
from kmedist.data import rows
from kmedist.learn.stack import ridge_members
from kmedist.store import checkpoints


@pytest.fixture
def stopping(cli, monkeypatch):
    """Stored bags in many blocks, and a context that interrupts after so many checkpoints."""
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoints, "_BLOCKS_PER_THREAD", 2)
    monkeypatch.setattr(planning, "_MIN_CHUNK_ROWS", 160)
    monkeypatch.setattr(predicting, "_PART_ROWS", 50)
    rng = np.random.default_rng(0)
    labels = np.array(["no", "yes"] * 80)
    points = rng.normal(size=(160, 20, 2)) * np.where(labels == "yes", 1.2, 1)[:, None, None]
    meta = pd.DataFrame({"age": rng.random(160)})
    km.Bags.from_arrays(points, labels=labels, meta=meta).save("bags")
    km.Bags.from_arrays(points[::-1], labels=labels).save("others")

    @contextmanager
    def after(n_written):
        original = checkpoints.Checkpoint._write
        written = count(1)

        def write(*arguments, **options):
            original(*arguments, **options)
            if next(written) == n_written:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(checkpoints.Checkpoint, "_write", write)
            yield

    return after


def left_behind():
    return list(Path().glob(".*unfinished"))


@pytest.mark.parametrize("flags", ["--auto", "--features random"])
def test_predict(cli, stopping, flags):
    cli(f"fit bags {flags} -o model")
    expected = cli("predict model bags").out
    for n_written in (1, 2):
        output = f"p{n_written}.csv"
        with stopping(n_written):
            cli(f"predict model bags -o {output}", status=130)
        assert left_behind()
        assert "Resumed" in cli(f"predict model bags -o {output}").err
        assert Path(output).read_text() == expected
        assert not left_behind()


def test_a_fit_resumes_its_embedding(cli, stopping):
    cli("fit bags --features random -o whole")
    with stopping(1):
        cli("fit bags --features random -o model", status=130)
    assert "Resumed" in cli("fit bags --features random -o model").err
    assert cli("predict model bags").out == cli("predict whole bags").out
    assert not left_behind()


@pytest.mark.parametrize("task", ["survival", "ranking", "anomaly"])
def test_other_outcomes_resume(cli, stopping, task):
    bags = km.load("bags")[:40]
    times = 1 + bags.meta["age"].to_numpy()
    labels = np.rec.fromarrays([times < 1.8, times]) if task == "survival" else times
    km.Bags(np.asarray(bags.samples), bags.offsets, labels=labels).save("timed")
    cli(f"fit timed --task {task} -o whole")
    with stopping(1):
        cli(f"fit timed --task {task} -o model", status=130)
    assert "Resumed" in cli(f"fit timed --task {task} -o model").err
    assert cli("predict model timed").out == cli("predict whole timed").out


@pytest.mark.parametrize("other", ["model others", "another bags"])
def test_another_job_takes_nothing_over(cli, stopping, other):
    cli("fit bags --features random -o model")
    cli("fit others --features random -o another")
    with stopping(1):
        cli("predict model bags -o p.parquet", status=130)
    assert "Resumed" not in cli(f"predict {other} -o p.parquet").err
    expected = pd.DataFrame(json.loads(cli(f"predict {other} --json").out)["predictions"])
    pd.testing.assert_frame_equal(pd.read_parquet("p.parquet"), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o file/deep/p.csv", "file is a file"),
        ("--report file/r.html", "file is a file"),
        ("-o folder.csv --overwrite", "folder.csv is a folder"),
    ],
)
def test_an_impossible_output_is_refused_at_once(cli, stopping, flags, message):
    Path("file").touch()
    Path("folder.csv").mkdir()
    assert message in cli(f"evaluate bags {flags}", status=2).err
    assert not left_behind()


@pytest.mark.parametrize("name", ["new/p.csv", "new/p.parquet", "memory://new/p.csv"])
def test_a_table_that_fails_half_way_leaves_the_old_one(cli, name):
    def parts():
        yield pd.DataFrame({"a": [3]})
        raise KeyboardInterrupt

    assert write_table_parts([pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2]})], name) == 2
    with pytest.raises(KeyboardInterrupt):
        write_table_parts(parts(), name)
    read = pd.read_csv if name.endswith("csv") else pd.read_parquet
    assert read(name)["a"].tolist() == [1, 2]
    assert not list(Path().glob("new/.*"))


def test_conditional_predictions(cli, stopping, monkeypatch):
    monkeypatch.setattr(rows, "row_chunks", lambda _: 20)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["x", "y"])
    table.to_csv("rows.csv", index=False)
    cli("conditional rows.csv --label y --lengthscale 1 -o model")
    cli("predict model rows.csv --quantiles 0.2 -o whole.csv")
    with stopping(2):
        cli("predict model rows.csv --quantiles 0.8 -o p.csv", status=130)
    cli("predict model rows.csv --quantiles 0.2 -o p.csv")
    assert Path("p.csv").read_text() == Path("whole.csv").read_text()
    with stopping(2):
        cli("predict model rows.csv --quantiles 0.2 -o q.csv", status=130)
    assert "Resumed" in cli("predict model rows.csv --quantiles 0.2 -o q.csv").err
    assert Path("q.csv").read_text() == Path("whole.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "n_written"),
    [("--covariates age --baselines none", 2), ("", 6), ("--baselines none --n-permutations 4", 6)],
)
def test_evaluate(cli, stopping, flags, n_written, monkeypatch):
    monkeypatch.setattr(checkpoints, "_BLOCKS_PER_THREAD", 100)
    command = f"evaluate bags --folds 3 --json {flags}"
    expected = json.loads(cli(f"{command} -o whole.csv").out)
    with stopping(n_written):
        cli(f"{command} -o p.csv", status=130)
    resumed = cli(f"{command} -o p.csv")
    assert "folds were there" in resumed.err
    found = json.loads(resumed.out)
    assert found.keys() == expected.keys()
    pd.testing.assert_frame_equal(
        *(pd.json_normalize(each).select_dtypes("number") for each in (found, expected))
    )
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), pd.read_csv("whole.csv"), atol=1e-5)
    assert not left_behind()


def test_the_automatic_smm_resumes_its_pass_over_very_many_bags(cli, stopping, monkeypatch):
    monkeypatch.setattr("kmedist.embedding.embed._MAX_CHECKPOINTED_BYTES", 0)
    command = "evaluate bags --covariates age --baselines none --folds 3"
    cli(f"{command} -o whole.csv")
    monkeypatch.setattr(ridge_members, "_MIN_STREAMED_BAGS", 1)
    monkeypatch.setattr(ridge_members, "_MIN_STREAMED_BLOCKS", 1)
    with stopping(1):
        cli(f"{command} -o p.csv", status=130)
    assert "Resumed a sum" in cli(f"{command} -o p.csv").err
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), pd.read_csv("whole.csv"), atol=1e-5)
