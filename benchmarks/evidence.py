"""Whether intervals cover, p-values hold their level, and the shift warning is right."""

import warnings
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import kmedist as km
from benchmarks.measuring import header, one_thread, row
from benchmarks.simulated_studies import POINT_DEVIATION, cohort

# The number of bags, and of replicates of each person.
DESIGNS = list(product((40, 200), (1, 4)))
# None, about that of a useful test, and nearly decisive.
EFFECTS = (0.0, 0.5, 1.2)
N_STUDIES = {40: 300, 200: 90}
N_FRESH_BAGS = 1000
N_PERMUTATIONS = 39
COHORTS_PER_MODEL = 4

Trial = Callable[[np.random.Generator, int, int, int], dict[str, float]]


def coverage(rng: np.random.Generator, number: int, *design: int) -> dict[str, float]:
    """Whether each interval holds the score, on fresh bags, of the model fitted to the study."""
    effect = EFFECTS[number % len(EFFECTS)]
    is_regression = number % 2 == 1
    bags = cohort(rng, *design, effect, is_regression)
    views = km.embed(bags, features="views")
    model = km.AutoSMMRegressor() if is_regression else km.AutoSMMClassifier()
    intervals = km.evaluate(model, views).intervals
    fresh = cohort(rng, N_FRESH_BAGS, 1, effect, is_regression)
    truth = km.evaluate(model.fit(views), fresh, folds="prefit").metrics
    return {
        name: ends[0] <= truth[name] <= ends[1]
        for name, ends in intervals.items()
        if ends and truth[name] is not None
    }


def null_rejection(rng: np.random.Generator, number: int, *design: int) -> dict[str, float]:
    is_regression = number % 2 == 1
    model = km.AutoSMMRegressor() if is_regression else km.AutoSMMClassifier()
    bags = cohort(rng, *design, 0.0, is_regression)
    result = km.evaluate(
        model, bags, baselines=[], n_permutations=N_PERMUTATIONS, random_state=number
    )
    return {"p ≤ 0.05": result.pvalue <= 0.05}


def shift_alarms(rng: np.random.Generator, number: int, *design: int) -> dict[str, float]:
    """New cohorts have 40 bags. The automatic and the plain SMM take turns."""
    model = km.AutoSMMClassifier() if number % 2 else km.SMMClassifier()
    model.fit(cohort(rng, *design, EFFECTS[1]))

    def cohorts(shift: float) -> Iterator[km.Bags]:
        for _ in range(COHORTS_PER_MODEL):
            yield cohort(rng, 40, design[1], EFFECTS[1], shift=shift)

    def warns(bags: km.Bags) -> bool:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.predict(bags)
        return any(getattr(warning.message, "code", "") == "shift" for warning in caught)

    return {
        "alike": np.mean([warns(bags) for bags in cohorts(0.0)]),
        "controls only": np.mean([warns(bags[bags.labels == 0]) for bags in cohorts(0.0)]),
        "moved": np.mean([warns(bags) for bags in cohorts(POINT_DEVIATION)]),
        "novelty ≤ 0.1": np.mean([model.novelty(bags) <= 0.1 for bags in cohorts(0.0)]),
    }


def run_quietly(trial: Trial, number: int, design: tuple[int, int]) -> dict[str, float]:
    with one_thread(), warnings.catch_warnings():
        warnings.simplefilter("ignore", km.KmedistWarning)
        return trial(np.random.default_rng([number, *design]), number, *design)


def tabulate(trial: Trial, share: float = 1.0) -> None:
    """Print each design's means, over this share of ``N_STUDIES``."""
    names: list[str] = []
    for design in DESIGNS:
        count = round(share * N_STUDIES[design[0]])
        results = Parallel(-1)(delayed(run_quietly)(trial, i, design) for i in range(count))
        means = pd.DataFrame(results, dtype=float).mean()
        if not names:
            names = list(means.index)
            print()
            header("bags", "replicates", "studies", *names)
        row(*design, count, *(f"{means.get(name, np.nan):.1%}" for name in names))


def main() -> None:
    tabulate(coverage)
    tabulate(null_rejection)
    tabulate(shift_alarms, share=1 / 3)
