"""Repeat the experiment in Kanagawa and Fukumizu's (2014) supplement, raw and normalised.

    python pipelines/recovery_table.py --runs 400

x is uniform on [0, 1] and y is N(x, 1); k = exp(−(x − x′)²) and ε = n^(−1/4). The table has the
mean absolute error of two probabilities at x = 0.5, and the rate at which it falls with n.
"""

import argparse

import common
import numpy as np
import pandas as pd
from scipy.stats import norm

import kmedist as km

RANGES = {"[0.5, ∞)": (0.5, np.inf), "[−1, 1]": (-1, 1)}
SIZES = 2 ** np.arange(4, 13)
PRINTED = [
    [0.0958, 0.0752, 0.0533, 0.0417, 0.0264, 0.0313, 0.0141, 0.0094, 0.0086],
    [0.0869, 0.0730, 0.0584, 0.0306, 0.0334, 0.0228, 0.0192, 0.0124, 0.0097],
]


def errors(n: int, seed: list[int]) -> list[float]:
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(n, 1))
    y = rng.normal(x[:, 0])
    deviations = []
    # This kernel is so smooth that 16 landmarks give the exact weights, and much sooner.
    settings = {
        "features": None if n <= 128 else km.Nystrom(16),
        "regularization": n**-0.25,
        "dtype": "float64",
    }
    for normalize in (False, True):
        model = km.ConditionalEmbedding(
            km.RBF.from_gamma(1),
            normalize=normalize,
            detrend=False,
            bandwidth=1.0,
            calibrate=False,
            **settings,
        )
        at = model.fit(x, y).predict_distribution([[0.5]])
        deviations += [
            abs(at.probability(*ends)[0] - np.diff(norm.cdf(ends, 0.5))[0])
            for ends in RANGES.values()
        ]
    return deviations


def tabulate(args: argparse.Namespace) -> None:
    sizes = SIZES[args.largest >= SIZES]
    means = [
        np.mean([errors(n, [args.seed, n, run]) for run in range(args.runs)], axis=0) for n in sizes
    ]
    columns = pd.MultiIndex.from_product([["printed", "raw", "normalised"], RANGES])
    table = pd.DataFrame(np.c_[np.transpose(PRINTED)[: len(sizes)], means], sizes, columns)
    table.loc["rate"] = np.polyfit(np.log(sizes), np.log(table.to_numpy()), 1)[0]
    print(table.round(3).to_string())


if __name__ == "__main__":
    parser = common.new_parser(__doc__, None, reads=False)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--largest", type=int, default=4096, help="the largest n")
    common.run(tabulate, parser)
