"""Survival, ranks and anomalies through the commands, with the automatic SMM as the default."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, seed in (("old", 0), ("new", 1)):
        rng = np.random.default_rng(seed)
        level = rng.normal(size=60)
        months = rng.exponential(20 * np.exp(-1.5 * level))
        ids = [f"{name}{i}" for i in range(60)]
        table = pd.DataFrame({"patient": ids, "MONTHS": months.clip(max=40).round(2)})
        table["DIED"] = np.where(months < 40, "1:DECEASED", "0:LIVING")
        table.to_csv(tmp_path / f"{name}_clinical.csv", index=False)
        cells = table.loc[np.repeat(np.arange(60), 12)].assign(x=rng.normal(level.repeat(12)))
        cells.to_csv(tmp_path / f"{name}.csv", index=False)
        cells[["patient", "x"]].to_csv(tmp_path / f"{name}_cells.csv", index=False)


def test_survival(cli):
    cli("fit old.csv --bag patient --label MONTHS --event DIED -o model")
    model = km.load("model")
    assert model.feature_names_in_.tolist() == ["x"]
    table = pd.read_csv(io.StringIO(cli("predict model new_cells.csv --times 6,12").out))
    assert list(table) == ["id", "risk", "survival_6", "survival_12", "novelty"]
    expected = model.predict_survival(km.read_bags("new_cells.csv", like=model), [6, 12])
    np.testing.assert_allclose(table[["survival_6", "survival_12"]], expected, atol=1e-4)
    # A second cohort's labels are found by the names that the model remembers.
    assert cli("report model new.csv -o r.html --json").json["metrics"]["concordance"] > 0.65
    assert "Survival by predicted risk" in Path("r.html").read_text()


def test_survival_labels_in_stores(cli):
    cli("ingest old_cells.csv --bag patient -o plain")
    labelling = "--label-table old_clinical.csv --label MONTHS --event DIED"
    found = cli(f"evaluate plain {labelling} --folds 2 --json").json
    assert found["metrics"]["concordance"] > 0.7
    assert list(found["baselines"]) == ["cox_on_summaries", "same_curve_for_all"]
    cli("ingest old.csv --bag patient --label MONTHS --event DIED -o both")
    cli("ingest new.csv --append -o both")
    clinical = pd.concat(map(pd.read_csv, ["old_clinical.csv", "new_clinical.csv"]))
    assert km.load("both").labels["event"].tolist() == (clinical["MONTHS"] < 40).tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--event DIED", "needs the column of times"),
        ("--label MONTHS --task survival", "--event DIED"),
        ("--label MONTHS --event DIED --task regression", "censored"),
        ("--label MONTHS --event DIED --order 1,2", "--order"),
        ("--label MONTHS --event DIED -C 1", "no SMM on one kernel for survival"),
        ("--label DIED --event MONTHS", "does not say which bags had the event"),
    ],
)
def test_survival_refusals(cli, flags, message):
    assert message in cli(f"fit old.csv --bag patient {flags} -o model", status=2).err


@pytest.mark.parametrize(
    ("flags", "estimator"),
    [
        ("--task anomaly --contamination 0.2", "AutoOneClassSMM"),
        ("--task anomaly --nu 0.2", "OneClassSMM"),
        ("--label DIED --order 0:LIVING,1:DECEASED", "AutoSMMRanker"),
        ("--pairs pairs.csv", "AutoSMMRanker"),
    ],
)
def test_the_automatic_smm_is_the_default(cli, flags, estimator):
    Path("pairs.csv").write_text("high,low\n" + "".join(f"old{i},old{i + 1}\n" for i in range(20)))
    cli(f"fit old.csv --bag patient --columns x {flags} -o model")
    assert type(km.load("model")).__name__ == estimator
