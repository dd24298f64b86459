"""How often ``compare`` finds drift between two months of orders, of which some were lost."""

import os

import numpy as np
import pandas as pd

import kmedist as km
from benchmarks.measuring import header, row
from kmedist.comparison.differences import Differences

N_RUNS = int(os.environ.get("KMEDIST_RUNS", 200))
N_CUSTOMERS = 300


def month(
    seed: int, start: str = "2024-03-01", days: int = 30, n: int = 150, rate: float = 8.0
) -> pd.DataFrame:
    """Draw a month of orders. Each customer has the same habits in every month."""
    habits = np.random.default_rng(0)
    rates = rate * habits.gamma(2, 0.5, n) * days / 30
    levels = habits.normal(size=n)
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(n), rng.poisson(rates))
    columns = {
        "customer": [f"c{i}" for i in who],
        "when": pd.Timestamp(start) + pd.to_timedelta(rng.integers(0, days, len(who)), "D"),
        "amount": (20 + levels[who] + rng.normal(size=len(who))).round(2),
        "kind": rng.choice(["web", "shop", "phone"], len(who)),
    }
    return pd.DataFrame(columns)


def compared(seed: int, lost: float) -> Differences:
    march = month(2 * seed + 1, days=31, n=N_CUSTOMERS)
    april = month(2 * seed + 2, "2024-04-01", n=N_CUSTOMERS).sample(
        frac=1 - lost, random_state=seed
    )
    sides = [km.read_bags(rows, bag="customer", time="when") for rows in (march, april)]
    return km.compare(*sides, n_permutations=199, random_state=seed)


def main() -> None:
    header("rows lost", f"runs of {N_RUNS} with drift", "naming a column or region, falsely")
    for lost in (0, 0.25, 0.75):
        n_found = n_false = 0
        for seed in range(N_RUNS):
            result = compared(seed, lost)
            named = set(result.changed_columns["column"]) - {"number of rows", "pause between rows"}
            n_found += result.pvalue <= 0.05
            n_false += bool(named) or not result.regions.empty
        row(f"{lost:.0%}", f"{n_found / N_RUNS:.1%}", f"{n_false / N_RUNS:.1%}")
