import re

import numpy as np
import pandas as pd

import kmedist as km
from tests.events import orders_and_labels
from tests.reference import ROOT, assert_close, long_table, spread_bags


def test_classify_bags_predicts_the_same_everywhere(pipeline, scheduler, tmp_path):
    long_table(spread_bags(0, 60, size=3000)).to_parquet(tmp_path / "cells.parquet")
    places = {"threads": "", "local": "--workers 2", "apart": f"--scheduler {scheduler}"}
    for name, flags in places.items():
        pipeline("classify_bags.py", f"cells.parquet --bag bag --label label -o {name} {flags}")
    threads, *others = (pd.read_parquet(tmp_path / name / "predictions.parquet") for name in places)
    assert (threads.label == threads.prediction).all()
    for other in others:
        pd.testing.assert_frame_equal(other, threads, atol=1e-5)


def test_a_mistake_exits_with_2(pipeline):
    assert (
        "no file"
        in pipeline("classify_bags.py", "absent.csv --bag a --label b -o out", status=2).stderr
    )


def test_gram_matrix(pipeline, scheduler, tmp_path):
    long_table(bags := spread_bags(0)).to_csv(tmp_path / "cells.csv", index=False)
    done = pipeline(
        "gram_matrix.py", f"cells.csv --bag bag --label label -o gram --scheduler {scheduler}"
    )
    assert "cross-validation on 40 bags" in done.stdout
    assert_close(km.load(tmp_path / "gram").values.compute(), km.gram(bags).values.compute())


def test_regression_anomalies_and_uncertain_points(pipeline, scheduler, tmp_path):
    rng = np.random.default_rng(0)
    bag = np.repeat(np.arange(60), 50)
    spread = np.where(bag == 7, 5, 1 + bag / 60)
    table = pd.DataFrame({"bag": bag, "x": rng.normal(scale=spread), "spread": spread})
    table.to_csv(tmp_path / "t.csv", index=False)
    pipeline(
        "regress_bags.py",
        f"t.csv --bag bag --label spread -o r --coverage 0.8 --scheduler {scheduler}",
    )
    assert (
        pd.read_parquet(tmp_path / "r/predictions.parquet")
        .eval("lower_spread < prediction_spread")
        .all()
    )
    pipeline("group_anomalies.py", f"t.csv --bag bag --columns x -o a --scheduler {scheduler}")
    assert pd.read_parquet(tmp_path / "a/scores.parquet").id[0] == "7"
    table[::30].assign(error=0.1, y=table.x > 0).to_csv(tmp_path / "g.csv", index=False)
    done = pipeline("uncertain_points.py", "g.csv --errors x=error --columns x --label y -o g")
    assert "SVM on drawn points" in done.stdout
    assert (
        pd.read_parquet(tmp_path / "g/predictions.parquet").eval("label == prediction").mean() > 0.9
    )


def test_domain_context(pipeline, tmp_path):
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(30), 30)
    y = rng.normal(size=900)
    pd.DataFrame({"site": site, "x": y + 2 * rng.normal(size=30)[site], "y": y}).to_csv(
        tmp_path / "t.csv", index=False
    )
    *_, alone, joined = pipeline(
        "domain_context.py", "t.csv --group site --label y"
    ).stdout.splitlines()
    assert float(joined.split()[-1]) > float(alone.split()[-1]) + 0.4


def test_conditional_density(pipeline, scheduler, tmp_path):
    x = np.random.default_rng(0).uniform(size=(200, 2))
    pd.DataFrame({"a": x[:, 0], "y": x.sum(axis=1)}).to_csv(tmp_path / "t.csv", index=False)
    pipeline("conditional_density.py", f"t.csv --label y -o out --scheduler {scheduler}")
    assert (tmp_path / "out/density.png").read_bytes().startswith(b"\x89PNG")
    assert abs(km.load(tmp_path / "out/model.zarr").predict([[0.5]])[0] - 1) < 0.15


def test_recovery_table(pipeline):
    row = next(
        line
        for line in pipeline("recovery_table.py", "--runs 60 --largest 32").stdout.splitlines()
        if line[:2] == "32"
    )
    np.testing.assert_allclose(
        np.array(row.split()[3:], float), [0.143, 0.188, 0.070, 0.068], atol=0.025
    )


def test_squash_reads_only_the_new_shard(pipeline, scheduler, tmp_path):
    for day in range(2):
        pd.DataFrame({"x": np.random.default_rng(day).normal(day, size=500)}).to_csv(
            tmp_path / f"{day}.csv", index=False
        )
    pipeline("squash.py", f"0.csv --size 20 -o out --scheduler {scheduler}")
    assert (
        "nothing was computed"
        in pipeline("squash.py", "0.csv --more 1.csv --size 20 -o out").stderr
    )
    merged = pd.read_parquet(tmp_path / "out/coreset.parquet")
    assert (len(merged), round(merged.weight.sum()), set(merged.file)) == (
        20,
        1000,
        {"0.csv", "1.csv"},
    )


def test_watch_drift_compares_each_period_with_the_store(pipeline, scheduler, tmp_path):
    rng = np.random.default_rng(0)
    for month, kinds in (("jan", "ab"), ("feb", "ab"), ("mar", "abc")):
        rows = pd.DataFrame({"x": rng.normal(size=200), "kind": rng.choice(list(kinds), 200)})
        rows.loc[:4, "x"] = np.nan
        rows.to_csv(tmp_path / f"{month}.csv", index=False)
    assert "feb.csv: no drift" in pipeline("watch_drift.py", "jan.csv --more feb.csv -o out").stdout
    (tmp_path / "jan.csv").unlink()
    later = f"out/reference.zarr --more mar.csv -o out --fail-on-drift --scheduler {scheduler}"
    assert "mar.csv: DRIFT" in pipeline("watch_drift.py", later, status=3).stdout
    assert pd.read_parquet(tmp_path / "out/mar.csv.regions.parquet")["rule"][0] == "kind is 'c'"


def test_a_result_never_replaces_an_input(pipeline, tmp_path):
    table = pd.DataFrame({"x": np.sin(np.arange(50))})
    table.to_parquet(tmp_path / "coreset.parquet")
    (tmp_path / "link").symlink_to(tmp_path)
    assert (
        "is an input" in pipeline("squash.py", "coreset.parquet --size 5 -o link", status=2).stderr
    )
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "coreset.parquet"), table)


def test_pipelines_use_only_public_names():
    """Users copy them, and only public names last."""
    scripts = list(ROOT.glob("pipelines/**/*.py"))
    assert scripts
    assert [
        path.name
        for path in scripts
        if re.search(r"(from|import) kmedist\.(?!plot$)", path.read_text(), re.MULTILINE)
    ] == []


def test_predict_events(pipeline, scheduler, tmp_path):
    orders, labels = orders_and_labels(30)
    orders.to_parquet(tmp_path / "orders.parquet")
    labels[:60].to_csv(tmp_path / "labels.csv", index=False)
    done = pipeline(
        "predict_events.py",
        "orders.parquet --bag customer --time when --label-table labels.csv --label churn "
        f"--cutoff as_of --gap 60D --predict-at 2024-08-01 -o out --scheduler {scheduler}",
    )
    assert "forward in time" in done.stdout
    scored = pd.read_parquet(tmp_path / "out/predictions.parquet").merge(labels[60:])
    assert len(scored) == 30
    assert scored.groupby("churn")["probability_1"].mean().diff()[1] > 0.2
