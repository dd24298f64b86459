"""The default model, and the other commands on automatic models and stores of views."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.learn.stack.machine import mean_members
from tests.reference import long_table, spread_bags

CELLS = "cells.csv --bag bag --label label"


@pytest.fixture
def bags(cli):
    long_table(spread_bags(0, 20)).to_csv("cells.csv", index=False)
    return km.read_bags("cells.csv", bag="bag", label="label")


def test_evaluate_shows_the_forest_and_the_views(cli, bags):
    run = cli(f"evaluate {CELLS} --folds 2 --json")
    assert run.json["estimator"] == "AutoSMMClassifier"
    assert run.json["metrics"]["roc_auc"] == 1
    assert list(run.json["baselines"]) == ["forest_on_summaries", "majority_class"]
    views = pd.DataFrame(run.json["views"])
    assert list(views) == ["view", "loss", "weight", "sees"]
    assert views["weight"].is_monotonic_decreasing
    assert "--auto" not in run.err


def test_weights_are_means_over_the_folds():
    first = pd.DataFrame({"view": ["a", "b"], "loss": [0.2, 0.4], "weight": [0.6, 0.4]})
    second = pd.DataFrame({"view": ["b", "a"], "loss": [0.2, 0.8], "weight": [1.0, 0.0]})
    means = mean_members([first.assign(sees=""), second.assign(sees="")])
    assert means["view"].tolist() == ["b", "a"]
    np.testing.assert_allclose(means[["loss", "weight"]], [[0.3, 0.7], [0.5, 0.3]])


def test_from_a_store_of_views_to_predictions_for_files(cli, bags):
    cli(f"embed {CELLS} --features views --seed 3 -o views")
    assert cli("info views --json").json["features"]["name"] == "views"
    assert "left out" in cli("evaluate views --folds 2").err
    fitted = cli("fit views --seed 3 --class-weight wide=2 -o model")
    expected = km.AutoSMMClassifier(class_weight={"wide": 2}, random_state=3).fit(bags)
    assert expected.views_["sees"][0] in fitted.out
    assert cli("info model --json").json["views"][0]["view"] == expected.views_["view"][0]
    predictions = pd.read_csv(io.StringIO(cli("predict model cells.csv").out))
    np.testing.assert_allclose(predictions.score_wide, expected.decision_function(bags), atol=1e-4)
    assert len(cli("explain model cells.csv --top 1 --json").json["points"]) == 20
    assert "--level2 linear" in cli("predict model cells.csv --by u", status=2).err
    cli("report model -o model.html")
    assert "The views that carried the weight" in Path("model.html").read_text()


def test_a_number_as_the_label_is_a_regression(cli):
    table = long_table(spread_bags(0, 20))
    table["label"] = np.where(table["label"] == "wide", 2.5, 1.5)
    table.to_csv("cells.csv", index=False)
    assert cli(f"fit {CELLS} -o m --json").json["estimator"] == "AutoSMMRegressor"
    refusal = cli(f"fit {CELLS} --auto --class-weight balanced -o n", status=2)
    assert "--class-weight" in refusal.err


@pytest.mark.parametrize(
    "flags",
    [
        "--kernel linear",
        "--lengthscale 2",
        "--dtype float64",
        "--features exact",
        "--n-components 8",
        "--level2 linear",
        "-C 1",
        "--solver libsvm",
        "--tol 0.1",
        "--max-iter 300",
        "--tune",
        "--loss hinge",
        "--epsilon 1",
        "--nu 0.1",
    ],
)
def test_flags_that_it_cannot_honour_are_refused_before_reading(cli, flags):
    message = cli(f"fit absent.csv --auto {flags} -o m", status=2).err
    assert "--auto" in message
    assert flags.split()[0] in message


@pytest.mark.parametrize(
    ("flags", "estimator"),
    [
        ("--auto --kernel auto", "AutoSMMClassifier"),
        ("--features views", "AutoSMMClassifier"),
        ("--task classification --class-weight balanced", "AutoSMMClassifier"),
        ("--kernel auto", "SMMClassifier"),
        ("--max-iter 300", "SMMClassifier"),
        ("--task anomaly --no-auto", "OneClassSMM"),
        ("--order narrow,wide -C 1", "SMMRanker"),
        ("--group label", "SMMClassifier"),
    ],
)
def test_the_flags_choose_the_model(cli, bags, flags, estimator):
    assert cli(f"fit {CELLS} {flags} -o m --json").json["estimator"] == estimator


@pytest.mark.parametrize("command", ["embed", "gram"])
def test_a_store_of_one_kernel_gets_that_kernel_and_says_so(cli, bags, command):
    cli(f"{command} {CELLS} -o store")
    run = cli("evaluate store --folds 2 --baselines none --json")
    assert run.json["estimator"] == "SMMClassifier"
    assert "--features views" in run.err
    assert "--features views" in cli("evaluate store --auto", status=2).err


@pytest.mark.parametrize("command", ["fit -o m", "evaluate --auto", "embed --features views -o m"])
def test_a_dry_run_plans_the_views(cli, bags, command):
    assert cli(f"{command} {CELLS} --dry-run --json").json["plan"]["stage"] == "Embedding"
    assert not Path("m").exists()


def test_plots_take_an_automatic_model(bags):
    from matplotlib.figure import Figure

    model = km.AutoSMMClassifier().fit(bags)
    ax = km.plot.decision_boundary(model, bags, ax=Figure().subplots())
    assert "an average bag" in ax.get_title(loc="left")
    with pytest.raises(km.KmedistError, match="solved exactly"):
        km.plot.convergence(model)
