"""How often the test rejects at the 5% level, in 5 dimensions."""

import numpy as np

import kmedist as km
from benchmarks.measuring import header, row


def main() -> None:
    header("method", "points each", "second sample", "trials", "rejected")
    for method, n, variance, trials in [
        ("exact", 500, 1, 400),
        ("exact", 500, 1.5, 200),
        ("linear", 5000, 1, 200),
        ("linear", 500, 1.5, 100),
    ]:
        rng = np.random.default_rng(0)
        rejected = 0
        for seed in range(trials):
            x = rng.normal(size=(n, 5))
            y = rng.normal(size=(n, 5)) * variance**0.5
            features = "random" if method == "linear" else "auto"
            found = km.two_sample_test(
                x, y, method=method, features=features, n_permutations=199, random_state=seed
            )
            rejected += found.pvalue <= 0.05
        row(method, n, f"N(0, {variance} I)", trials, f"{rejected / trials:.1%}")
