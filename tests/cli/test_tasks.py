import numpy as np
import pandas as pd
import pytest


@pytest.fixture(autouse=True)
def files(tmp_path):
    rng, bag = np.random.default_rng(0), np.repeat(np.arange(40), 60)
    spread, side = 1 + bag / 20, np.tile(["left", "right"], 1200)
    columns = {"bag": bag, "x": rng.normal(scale=np.where(side == "left", spread, 1)), "side": side}
    labels = {
        "spread": spread,
        "twice": 2 * spread,
        "grade": bag // 10,
        "wide": np.where(bag >= 30, "yes", "no"),
    }
    labels["odd"] = np.where(bag % 10 == 3, "yes", "no")
    columns["z"] = rng.normal(scale=np.where(labels["odd"] == "yes", 3, 1))
    pd.DataFrame(columns | labels).to_csv(tmp_path / "t.csv", index=False)


READ = "t.csv --bag bag --columns x"


@pytest.mark.parametrize(
    ("flags", "task", "metric", "least", "columns"),
    [
        (
            "--label grade --loss logistic",
            "classification",
            "roc_auc",
            0.75,
            ["score_0", "probability_3"],
        ),
        (
            "--label wide --class-weight yes=3 --tune",
            "classification",
            "roc_auc",
            0.85,
            ["probability_yes"],
        ),
        (
            "--label spread --loss epsilon_insensitive",
            "regression",
            "r2",
            0.7,
            ["prediction", "lower", "upper"],
        ),
        ("--label spread,twice", "regression", "r2", 0.7, ["label_twice", "upper_twice"]),
        (
            "--label wide --order no,yes --task ranking",
            "ranking",
            "pairwise_accuracy",
            0.85,
            ["score_higher"],
        ),
        ("--label grade --task ranking", "ranking", "pairwise_accuracy", 0.85, ["score_higher"]),
        (
            "--label odd --task anomaly --contamination 0.2",
            "anomaly",
            "roc_auc",
            0.95,
            ["score_anomaly"],
        ),
    ],
)
def test_each_task_from_files_to_explanations(cli, flags, task, metric, least, columns):
    read = "t.csv --bag bag --columns z" if task == "anomaly" else READ
    found = cli(f"evaluate {read} {flags} --folds 2 --baselines none --json")
    assert found.json["task"] == task
    assert found.json["metrics"][metric] > least
    assert (f"The task is {task}" in found.err) == ("--task" not in flags)
    # The evaluation has exercised the search for C.
    cost = "" if task == "anomaly" else "-C 10"
    assert cli(f"fit {read} {flags} {cost} -o model --json").json["task"] == task
    labels = "--label spread,twice" if "," in flags else ""
    predictions = cli(f"predict model t.csv {labels} --json").json["predictions"]
    assert set(columns) <= set(predictions[0])
    bags = pd.DataFrame(cli("explain model t.csv -o points.parquet --json").json["bags"])
    sums = pd.read_parquet("points.parquet").groupby("id", sort=False).contribution.sum()
    np.testing.assert_allclose(sums, bags.score, atol=1e-9)


def test_subgroups_average_to_their_bag(cli):
    cli(f"fit {READ} --label spread --level2 linear -o model")
    whole = pd.DataFrame(cli("predict model t.csv --json").json["predictions"])
    parts = pd.DataFrame(cli("predict model t.csv --by side --json").json["predictions"])
    np.testing.assert_allclose(
        (parts.share * parts.prediction).groupby(parts.id, sort=False).sum(), whole.prediction, 1e-3
    )
    last = parts[parts.id == "39"].set_index("side").prediction
    assert last["left"] > last["right"] + 0.5
    assert len(cli("explain model t.csv --top 2 --json").json["points"]) == 80


def test_ranking_from_a_table_of_pairs(cli, tmp_path):
    (tmp_path / "pairs.csv").write_text(
        "better,worse\n" + "".join(f"{i + 20},{i}\n" for i in range(20))
    )
    assert cli(f"fit {READ} --pairs pairs.csv -C 10 -o model --json").json["task"] == "ranking"
    scores = [row["score_higher"] for row in cli("predict model t.csv --json").json["predictions"]]
    assert np.corrcoef(scores, np.arange(40))[0, 1] > 0.7


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"fit {READ} -o other", "--task anomaly"),
        (
            f"fit {READ} --label spread --class-weight balanced -o other",
            "does not apply to regression",
        ),
        (f"fit {READ} --task anomaly --tune -o other", "by its labels"),
        ("predict model t.csv --by side", "--level2 linear"),
        ("predict model t.csv --coverage 0.5", "regression"),
        ("explain model t.csv --target maybe", "not one of the classes"),
    ],
)
def test_mistakes_are_named(cli, command, message):
    if " model " in command:
        cli(f"fit {READ} --label wide -C 1 -o model")
    assert message in cli(command, status=2).err


def test_conditional_on_rows_and_on_bags(cli, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=400)
    rows = pd.DataFrame({"x": x, "kind": np.tile(["a", "b"], 200), "y": rng.normal(5 * x, 0.1 + x)})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "new.csv").write_text("kind,x,name\nb,0.1,p\nb,,q\nb,0.9,r\nb,1e4,s\n")
    found = cli("conditional rows.csv --label y --kernel rbf -o model --json").json
    assert (
        found["n_test"],
        found["metrics"]["pinball_loss"] < found["baselines"]["marginal"]["pinball_loss"] / 2,
    ) == (80, True)
    rows.assign(y=rows.y + 0.01).to_csv(tmp_path / "other.csv", index=False)
    again = cli("conditional rows.csv --label y --kernel rbf -o model --test other.csv --json")
    assert ("nothing was computed" in again.err, again.json["n_test"]) == (True, 400)
    done = cli(
        "predict model new.csv --missing drop --keep name --quantiles 0.1,0.9 --probability :2 "
        "--json"
    ).json
    table = pd.DataFrame(done["predictions"])
    assert table.reason.notna().tolist() == [False, True, False, False]
    table = table[table.reason.isna()]
    assert table.upper.isna().tolist() == [False, False, True]
    assert (table.id.tolist(), table.kept_name.tolist(), table.far.tolist()) == (
        [0, 2, 3],
        list("prs"),
        [False, False, True],
    )
    np.testing.assert_allclose(
        table["probability_:2"].astype(float), [1, 0, (rows.y <= 2).mean()], atol=0.06
    )
    assert [each["code"] for each in done["warnings"]] == ["far-query"]
    assert (
        cli(f"conditional {READ} --label spread,twice --regularization 0.01 -o bags --json").json[
            "level2"
        ]
        is not None
    )
    assert "quantile_0.5_twice" in cli("predict bags t.csv --probability 1:2,:").out
    assert "--label" in cli("conditional rows.csv", status=2).err
