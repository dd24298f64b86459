import io
import subprocess
import sys
import tracemalloc
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from dask.optimization import cull

import kmedist as km
from kmedist.embedding.embed import plan_embedding
from kmedist.solvers import matrix
from kmedist.store import checkpoints
from tests.read.test_fcs import EVENTS, SPILLED, spilled
from tests.reference import chunk_files, flip_bit, long_table, spread_bags

READ = "--bag bag --label label"


@pytest.fixture(autouse=True)
def files(tmp_path):
    long_table(spread_bags(0)).to_csv(tmp_path / "train.csv", index=False)
    long_table(spread_bags(1, 6))[["v", "bag", "u"]].to_parquet(tmp_path / "new.parquet")


def test_from_files_through_stores_to_predictions(cli):
    assert cli(f"ingest train.csv {READ} -o bags --json").json["label_counts"] == {
        "narrow": 20,
        "wide": 20,
    }
    embedded = cli(
        "embed bags -o emb --features random --n-components 64 --lengthscale 2,3 --json"
    ).json
    assert (embedded["kernel"]["lengthscale"], embedded["features"]["n_components"]) == ([2, 3], 64)
    fitted = cli(
        "fit emb -o model -C 7 --level2 linear --solver distributed --tol 1e-6 --json"
    ).json
    assert (fitted["C"], fitted["level2"], fitted["solver"]) == (7, None, "distributed")
    assert fitted["duality_gap"] <= 1e-6
    table = pd.read_csv(io.StringIO(cli("predict model new.parquet").out))
    assert table.prediction.tolist() == ["narrow", "wide"] * 3
    cli("embed new.parquet --like model -o new")
    cli("predict model new --positive narrow -o out.parquet")
    np.testing.assert_allclose(
        pd.read_parquet("out.parquet").score_narrow, -table.score_wide, rtol=1e-6
    )
    for store, shown in {"bags": "1,600", "emb": "random", "model": "SMMClassifier"}.items():
        assert shown in cli(f"info {store}").out


@pytest.mark.parametrize("command", ["ingest", "embed", "fit -C 1"])
def test_running_again_does_nothing_and_another_job_is_refused(cli, command):
    cli(f"{command} train.csv {READ} -o out")
    assert "nothing was computed" in cli(f"{command} train.csv {READ} -o out").err
    assert "--overwrite" in cli(f"{command} train.csv {READ} --columns u -o out", status=2).err
    assert cli(f"{command} train.csv {READ} --columns u -o out --overwrite --json").json[
        "columns"
    ] == ["u"]


def test_evaluate(cli):
    assert (
        "SVM on the bag means" in cli(f"evaluate train.csv {READ} --folds 2 -C 1 -o folds.csv").out
    )
    assert pd.read_csv("folds.csv").fold.nunique() == 2
    found = cli(f"evaluate train.csv {READ} --folds 30 -C 1 --baselines none --json").json
    assert (found["task"], found["n_bags"], found["metrics"]["roc_auc"]) == (
        "classification",
        40,
        1,
    )
    assert [warning["code"] for warning in found["warnings"]] == ["fewer-folds"]


def test_a_store_takes_new_labels_from_a_table(cli):
    cli("embed train.csv --bag bag --columns u,v -o emb")
    pd.DataFrame({"bag": [f"b{i}" for i in range(40)], "odd": np.arange(40) % 2}).to_csv(
        "odd.csv", index=False
    )
    assert cli("fit emb --label-table odd.csv --label odd -C 1 -o model --json").json[
        "classes"
    ] == [0, 1]
    assert "--weight was settled" in cli("fit emb --weight u -o other", status=2).err


def test_info_finds_a_flipped_bit(cli):
    cli(f"ingest train.csv {READ} -o bags")
    flip_bit(chunk_files("bags", "samples")[0])
    assert cli("info bags --json", status=2).json["error"]["code"] == "bad-store"


def test_ids_stay_text_in_a_spreadsheet(cli):
    km.SMMClassifier(C=1).fit(spread_bags(0), np.arange(40) % 2 * 2 - 1).save("model")
    pd.DataFrame({"id": ["=1+1", "-3", "@x"], "u": [0, 1, 2.5], "v": 0}).to_csv(
        "odd.csv", index=False
    )
    lines = cli("predict model odd.csv --bag id").out.splitlines()
    assert [line.split(",")[0] for line in lines] == ["id", "'=1+1", "-3", "'@x"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate absent.csv --bag a", "no file"),
        ("evaluate train.csv --bag bag --columns u,v", "no labels"),
        (f"evaluate train.csv {READ} --positive tall", "not one of the classes"),
        (f"evaluate train.csv {READ} -C big", "number"),
        (f"evaluate train.csv {READ} --n-components 8", "--features"),
        (f"evaluate train.csv {READ} --kernel linear --lengthscale 2", "no parameter"),
        (f"evaluate train.csv {READ} -o new.parquet", "--overwrite"),
        (f"evaluate train.csv {READ} --workers 0", "workers"),
        (f"evaluate train.csv {READ} --memory lots", "2GB"),
        (f"ingest train.csv {READ} -o new.parquet --overwrite", "never overwritten"),
        (f"ingest train.csv {READ} -o train.csv/inside", "train.csv"),
        ("predict train.csv train.csv", "not a kmedist store"),
        ("info absent", "does not exist"),
        ("fit train.csv", "--output"),
        ("fit --nonsense", "nonsense"),
    ],
)
def test_mistakes_get_one_message_and_status_2(cli, command, message):
    run = cli(f"{command} --json", status=2)
    assert message in run.json["error"]["message"]
    assert run.err.count("Error:") == 1


def test_help_does_not_import_the_library():
    code = "import sys, kmedist.cli; print({'numpy', 'dask', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(km, name).__doc__ for name in km.__all__)


def test_gram_to_model_to_predictions(cli):
    made = cli(f"gram train.csv {READ} --kernel matern:nu=2.5 --normalize -o gram --json").json
    assert (made["shape"], made["kernel"]["nu"], made["features"], made["normalize"]) == (
        [40, 40],
        2.5,
        None,
        True,
    )
    cli("fit gram --level2 polynomial:degree=3 -C 10 -o model")
    assert "kmedist gram" in cli("predict model new.parquet", status=2).err
    cli("gram new.parquet train.csv --like model -o between")
    assert [
        row["prediction"] for row in cli("predict model between --json").json["predictions"]
    ] == ["narrow", "wide"] * 3
    assert len(cli(f"gram train.csv {READ} --scales 1,2 -o g{{scale}} --json").json["grams"]) == 2
    assert "would be lost" in cli("fit gram -o gram --overwrite", status=2).err


def test_compare_runs_one_test_whatever_is_asked_for(cli):
    # A label that tells nothing has a p-value that any change of test would move.
    table = pd.read_csv("train.csv")
    table.assign(label=pd.factorize(table["bag"])[0] // 2 % 2).to_csv("null.csv", index=False)
    cli(f"ingest null.csv {READ} -o stored")
    expected = km.compare(km.load("stored")).pvalue
    assert 0.01 < expected < 1
    for flags in ("", "--details", "-o regions.csv", "--report page.html"):
        assert cli(f"compare null.csv {READ} {flags} --json").json["pvalue"] == expected
    assert cli("compare stored --json").json["pvalue"] == expected
    assert "region" in pd.read_csv("regions.csv")
    assert "u" not in cli("compare stored").out.split()
    assert "u" in cli("compare stored --details").out.split()


@pytest.mark.parametrize("flags", ["--kernel auto", "--features exact"])
def test_compare_sends_flags_of_the_kernel_test_to_it(cli, flags):
    message = cli(f"compare train.csv {READ} {flags}", status=2).err
    assert flags.split()[0] in message
    assert "two_sample_test" in message


def test_compare(cli):
    assert cli(f"compare train.csv {READ} --json").json["pvalue"] == 0.001
    assert cli("compare train.csv new.parquet --columns u,v --json").json["pvalue"] > 0.05
    assert cli("compare train.csv new.parquet --bag bag --columns u,v --json").json["sizes"] == [
        40,
        6,
    ]
    cli(f"embed train.csv {READ} -o embedded")
    assert cli("compare embedded -o between.csv --json").json["shape"] == [40, 40]
    assert "--distances" in cli("compare embedded", status=2).err
    cli("compare new.parquet --bag bag -o distances.csv")
    expected = km.mmd(km.read_bags("new.parquet", bag="bag"))
    np.testing.assert_allclose(pd.read_csv("distances.csv", index_col="id"), expected, atol=1e-8)


def test_gaussians_from_error_columns_or_from_bags(cli):
    cli(f"fit train.csv {READ} --gaussians diagonal --features exact -C 10 -o model")
    assert (
        pd.read_csv(io.StringIO(cli("predict model new.parquet").out)).prediction.tolist()
        == ["narrow", "wide"] * 3
    )
    pd.DataFrame({"u": np.sin(np.arange(20)), "sig_u": [0.1, 3] * 10, "y": ["a", "b"] * 10}).to_csv(
        "stars.csv", index=False
    )
    cli("fit stars.csv --errors u=sig_u --label y -o flexible")
    assert (
        pd.read_csv(io.StringIO(cli("predict flexible stars.csv").out)).prediction.tolist()
        == ["a", "b"] * 10
    )


def test_a_retried_job_repeats_its_warnings(cli):
    for _ in range(2):
        found = cli(
            f"fit train.csv {READ} --solver distributed -C 100 --max-iter 1 -o model --json"
        ).json
        assert [warning["code"] for warning in found["warnings"]] == ["not-converged"]


@pytest.mark.parametrize(
    "command", ["ingest", "embed", "gram", "fit", "conditional", "squash --size 5"]
)
def test_a_dry_run_plans_and_writes_nothing(cli, command, tmp_path):
    before = set(tmp_path.iterdir())
    flags = (
        "--bag bag --label u_mean --label-table means.csv --columns u,v --regularization 0.01"
        if command == "conditional"
        else READ
    )
    pd.read_csv("train.csv").groupby("bag").u.mean().rename("u_mean").to_csv("means.csv")
    plan = cli(f"{command} train.csv {flags} -o out --dry-run --json").json["plan"]
    assert set(tmp_path.iterdir()) - before == {tmp_path / "means.csv"}
    assert min(plan[name] for name in ("n_tasks", "task_bytes", "output_bytes", "seconds")) > 0


def test_a_killed_fit_starts_from_its_checkpoint(cli, monkeypatch):
    rounds, ask = [], matrix.BlockMatrix.ask

    def counted(self, questions):
        rounds.append(1)
        if len(rounds) == fatal:
            raise KeyboardInterrupt
        return ask(self, questions)

    monkeypatch.setattr(matrix, "_ONE_TASK_BYTES", 0)
    monkeypatch.setattr(matrix.BlockMatrix, "ask", counted)
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    command, fatal = f"fit train.csv {READ} --solver distributed --json -o", None
    expected, whole = cli(f"{command} whole").json, len(rounds)
    fatal = 2 * whole - 2
    cli(f"{command} model", status=130)
    assert cli(f"{command} model").json["C"] == expected["C"]
    assert len(rounds) - fatal < whole / 2


def test_no_task_takes_more_memory_than_planned(cli):
    km.Bags(np.random.default_rng(0).normal(size=(500_000, 4)), 50 * np.arange(10_001)).save("bags")
    plan, peaks = cli("embed bags -o out --features random --dry-run --json").json["plan"], []
    bags = km.load("bags")
    values, _ = plan_embedding(bags, km.embed(bags[:9], features="random").features)
    for block in range(values.npartitions):
        tracemalloc.start()
        dask.get(cull(dict(values.dask), [key := (values.name, block, 0)])[0], key)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert plan["task_bytes"] / 10 < max(peaks) < plan["task_bytes"]


@pytest.mark.parametrize("flags", ["--columns x,kind", "--bag bag --missing impute"])
def test_compare_does_not_depend_on_which_side_has_a_new_category(flags, cli):
    rng = np.random.default_rng(0)
    for name, kinds in {"old": "abc", "new": "abcz"}.items():
        table = pd.DataFrame({"bag": np.arange(240) // 20, "x": rng.normal(size=240)})
        table = table.assign(kind=rng.choice(list(kinds), 240), gappy=table.x.mask(table.x > 1))
        table.to_csv(f"{name}.csv", index=False)
    forward = cli(f"compare old.csv new.csv {flags} --json").json
    backward = cli(f"compare new.csv old.csv {flags} --json").json
    assert max(forward["pvalue"], backward["pvalue"]) < 0.01
    assert forward["columns"][0]["measure"] == backward["columns"][0]["measure"] == "share of 'z'"


def test_a_store_decides_how_a_file_is_compared_but_not_its_categories(cli):
    for name, kinds in {"old": "ab", "new": "az"}.items():
        table = pd.DataFrame({"bag": np.arange(8) // 4, "x": np.arange(8) + 0.5, "unused": 1.5})
        table.assign(kind=list(kinds) * 4).to_csv(f"{name}.csv", index=False)
    flags = "--bag bag --columns x,kind --transform x=log1p"
    cli(f"ingest old.csv {flags} -o old")
    expected = cli(f"compare new.csv old.csv {flags} --distances --json").json
    result = cli("compare new.csv old --distances --json").json
    np.testing.assert_allclose(result["mmd"], expected["mmd"])
    assert result["warnings"] == []


def test_embeddings_cannot_be_ingested(cli):
    cli(f"embed train.csv {READ} -o emb")
    assert "has no rows" in cli("ingest emb -o bags", status=2).err


def test_fcs_files_are_compensated_unless_a_flag_says_not_to(cli):
    Path("a.fcs").write_bytes(spilled())
    for flag, expected in (("", EVENTS), ("--compensate", EVENTS), ("--no-compensate", SPILLED)):
        cli(f"ingest a.fcs {flag} --columns * -o bags --overwrite")
        np.testing.assert_allclose(km.load("bags").samples, expected, rtol=1e-4)
        cli(f"ingest bags {flag} -o copy --overwrite")
    assert "--compensate was settled" in cli("ingest bags --compensate -o other", status=2).err
