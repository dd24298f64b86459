"""From Parquet to predictions for 10⁷ and 10⁸ events at three cut-offs, beside DuckDB and LightGBM.

The rows are in order of time, as a warehouse exports them. Each method learns from the first two
cut-offs, and scores the third. KMEDIST_EVENTS may list other numbers of events.
"""

import os
import tempfile
import time
import warnings
from pathlib import Path

import duckdb
import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import kmedist as km
from benchmarks.measuring import header, small_cluster

START = pd.Timestamp("2024-01-01")
CUTOFF_DAYS = (180, 240, 300)
EVENTS_PER_ENTITY = 100
N_FILES = 60
AGGREGATES = """
select l.*, count(e.amount) as n, sum(amount) as total, avg(amount) as mean, stddev(amount) as sd,
  max(amount) as most, arg_max(amount, "when") as last, min(age) as recency, max(age) as tenure,
  count(*) filter (age <= 7) as week, count(*) filter (age <= 30) as month,
  sum(amount) filter (age <= 30) as spent, count(*) filter (age <= 90) as quarter,
  avg((channel = 'web')::int) as web, avg((channel = 'shop')::int) as shop,
  avg(items) as items, avg(amount) filter (channel = 'web') as on_web
from '{folder}/labels.parquet' l left join (
  select *, epoch(timestamp '{cutoff}' - "when") / 86400 as age from '{folder}/events/*.parquet'
  where "when" < timestamp '{cutoff}') e using (customer)
where as_of = timestamp '{cutoff}' group by all
"""


def write_events(folder: Path, n_events: int) -> pd.DataFrame:
    """Customers order at their own rates, and half as often in the weeks before they leave."""
    rng = np.random.default_rng(0)
    n = n_events // EVENTS_PER_ENTITY
    rates = rng.lognormal(0, 0.7, n)
    spends = rng.normal(3, 0.5, n)
    leaves = rng.exponential(900, n) * np.exp(spends - 3)
    (folder / "events").mkdir()
    days = np.linspace(0, 360, N_FILES + 1)
    for i, day in enumerate(days[:-1]):
        odds = rates * np.clip((leaves - day) / 60 + 0.5, 0.5, 1) * (day < leaves)
        customer = rng.choice(
            n, n_events // N_FILES + (i < n_events % N_FILES), p=odds / odds.sum()
        )
        seconds = np.sort(rng.uniform(day, days[i + 1], len(customer))) * 86_400
        rows = {
            "customer": customer,
            "when": START + pd.to_timedelta(seconds.astype(np.int64), "s"),
            "amount": rng.lognormal(spends[customer]).round(2),
            "items": rng.poisson(2, len(customer)) + 1,
            "channel": pd.Categorical.from_codes(
                rng.integers(4, size=len(customer)), ["web", "shop", "app", "phone"]
            ),
        }
        pd.DataFrame(rows).to_parquet(folder / "events" / f"part-{i:02}.parquet")
    labels = pd.concat(
        pd.DataFrame(
            {
                "customer": range(n),
                "as_of": START + pd.Timedelta(days=day),
                "gone": (leaves < day + 60) * 1,
            }
        )
        for day in CUTOFF_DAYS
    )
    labels.to_parquet(folder / "labels.parquet", index=False)
    return labels


def with_kmedist(folder: Path, labels: pd.DataFrame, title: str) -> float:
    last = labels["as_of"].max()
    store = folder / "events.zarr"
    with small_cluster(f"{title}: kmedist"):
        began = time.perf_counter()
        km.read_bags(f"{folder}/events/*.parquet", bag="customer", time="when").save(store)
        stored = time.perf_counter()
        past = labels[labels["as_of"] < last]
        bags = km.read_bags(store, label_table=past, label="gone", cutoff="as_of")
        model = km.AutoSMMClassifier().fit(bags)
        fitted = time.perf_counter()
        today = km.read_bags(
            store, label_table=labels[labels["as_of"] == last], label="gone", like=model
        )
        scores = model.predict_proba(today)[:, 1]
        steps = np.diff([began, stored, fitted, time.perf_counter()])
    print(
        "Storing, fitting and predicting took " + ", ".join(f"{step:.0f}" for step in steps) + " s."
    )
    return roc_auc_score(today.labels, scores)


def with_duckdb(folder: Path, labels: pd.DataFrame) -> float:
    connection = duckdb.connect(
        config={"threads": 2, "memory_limit": "2GB", "temp_directory": str(folder)}
    )
    cutoffs = labels["as_of"].drop_duplicates()
    *past, today = (
        connection.sql(AGGREGATES.format(folder=folder, cutoff=each)).df() for each in cutoffs
    )
    train = pd.concat(past)
    features = train.columns[3:]
    model = lightgbm.LGBMClassifier(n_estimators=200, n_jobs=2, verbose=-1).fit(
        train[features], train["gone"]
    )
    return roc_auc_score(today["gone"], model.predict_proba(today[features])[:, 1])


def main() -> None:
    warnings.simplefilter("ignore", km.KmedistWarning)
    header("job", "time", "a worker's peak", "the client's peak")
    for n_events in map(float, os.environ.get("KMEDIST_EVENTS", "1e7 1e8").split()):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            labels = write_events(folder, int(n_events))
            ours = with_kmedist(folder, labels, f"{n_events:,.0f} events")
            began = time.perf_counter()
            theirs = with_duckdb(folder, labels)
            print(
                f"DuckDB and LightGBM took {time.perf_counter() - began:.0f} s. The AUROC is "
                f"{ours:.3f}, and theirs {theirs:.3f}."
            )
