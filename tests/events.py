"""Made-up events, whose label is whether a customer stays away after a cut-off."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-01-01")
CUTOFFS = pd.to_datetime(["2024-04-01", "2024-06-01", "2024-08-01"])
READING = {"bag": "customer", "time": "when", "cutoff": "as_of", "label": "churn"}


def orders_and_labels(n_customers=60, seed=0):
    rng = np.random.default_rng(seed)
    n_rows = 30 * n_customers
    customer = rng.integers(n_customers, size=n_rows)
    days = rng.uniform(0, 300, n_rows)
    orders = pd.DataFrame(
        {
            "customer": [f"c{i}" for i in customer],
            "when": START + pd.to_timedelta(days, "D").floor("D"),
            "amount": np.where(rng.random(n_rows) < 0.1, np.nan, rng.lognormal(3, 1, n_rows)),
            "channel": rng.choice(["web", "shop", "phone"], n_rows),
        }
    )
    leaves = rng.uniform(30, 400, n_customers)
    labels = pd.DataFrame(
        [
            {"customer": f"c{i}", "as_of": cutoff, "churn": int(leaves[i] < (cutoff - START).days)}
            for cutoff in CUTOFFS
            for i in range(n_customers)
        ]
    )
    return orders[days < leaves[customer]].reset_index(drop=True), labels
