"""Whether noise scores as noise under default settings, and a planted signal is still found.

KMEDIST_RUNS sets the number of null draws, and KMEDIST_DESIGNS picks designs by their functions.
"""

import os
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import kmedist as km
from benchmarks.measuring import header, one_thread, row
from benchmarks.null_designs import DESIGNS, Design

N_NULL_DRAWS = int(os.environ.get("KMEDIST_RUNS", 200))
N_PLANTED_DRAWS = max(2, N_NULL_DRAWS // 10)
N_PERMUTATIONS = 39
PLANTED_EFFECT = 1.0
LEVEL = 0.05


def run_study(design: Design, effect: float, seed: int) -> dict[str, float]:
    """Give the AUROC, and whether ``evaluate`` and ``compare`` find anything.

    With covariates, the AUROC is a half plus the gain over the covariates alone.
    """
    with one_thread(), warnings.catch_warnings():
        warnings.simplefilter("ignore", km.KmedistWarning)
        study = design(np.random.default_rng(seed), effect)
        shared = {"n_permutations": N_PERMUTATIONS, "random_state": seed}
        model = study.model or km.AutoSMMClassifier(covariates=study.covariates)
        result = km.evaluate(
            model, study.data, folds=study.folds, baselines=[], **shared, **study.options
        )
        auroc = result.metrics["roc_auc"]
        if study.covariates:
            auroc += 0.5 - result.baselines["covariates_alone"]["roc_auc"]
        found = {"auroc": auroc, "evaluate": result.pvalue <= LEVEL, "compare": np.nan}
        if study.model is None:
            compared = km.compare(study.data, covariates=study.covariates, **shared)
            pvalues = [compared.pvalue, *compared.columns["pvalue"], *compared.regions["pvalue"]]
            found["compare"] = min(pvalues) <= LEVEL
        return found


def summary(design: Design, effect: float, n_draws: int) -> list[str]:
    draws = Parallel(-1)(delayed(run_study)(design, effect, seed) for seed in range(n_draws))
    auroc, *rates = pd.DataFrame(draws, dtype=float).mean()
    return [f"{auroc:.3f}", *("" if np.isnan(rate) else f"{rate:.1%}" for rate in rates)]


def main() -> None:
    chosen = os.environ.get("KMEDIST_DESIGNS", "").split()
    print(f"{N_NULL_DRAWS} draws of noise, and {N_PLANTED_DRAWS} with a planted signal.\n")
    columns = ("AUROC", "`evaluate` finds", "`compare` finds")
    header("design", *(f"{kind}: {name}" for kind in ("noise", "planted") for name in columns))
    for name, design in DESIGNS.items():
        if not chosen or design.__name__ in chosen:
            noise = summary(design, 0.0, N_NULL_DRAWS)
            row(name, *noise, *summary(design, PLANTED_EFFECT, N_PLANTED_DRAWS))
