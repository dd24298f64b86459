"""Power and level of ``compare`` for grades, pairs of sides and survival, and of ``confirm``."""

import os
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import kmedist as km
from benchmarks.measuring import header, row
from kmedist.comparison.differences import Differences

N_RUNS = int(os.environ.get("KMEDIST_RUNS", 100))
ALPHA = 0.05
GRADES = ["none", "mild", "moderate", "severe"]


def cohort(seed: int, shares: ArrayLike, labels: ArrayLike, n_cells: int = 150) -> km.Bags:
    """Draw bags that have about these shares of cells with high CD34 and low CD45."""
    rng = np.random.default_rng([seed, 3])
    shares = np.asarray(shares) * rng.lognormal(0, 0.3, np.shape(shares))
    cells = rng.normal(size=(len(shares), n_cells, 3))
    cells[rng.random(cells.shape[:2]) < shares[:, None]] += [5, -5, 0]
    return km.Bags.from_arrays(cells, labels=labels, columns=["CD34", "CD45", "CD19"])


def graded(seed: int, shares: list[float], is_ordered: bool = True, **options: int) -> km.Bags:
    """Draw eight bags of each of the ``GRADES``, which have these shares."""
    labels = pd.Categorical(np.repeat(GRADES, 8), GRADES, ordered=is_ordered)
    return cohort(seed, np.repeat(shares, 8), labels, **options)


def followed(seed: int, log_ratio: float, n_bags: int = 80) -> km.Bags:
    """Draw censored times, whose log hazard is ``log_ratio`` higher at a share of 10% than at 0."""
    rng = np.random.default_rng([seed, 4])
    shares = rng.uniform(0, 0.1, n_bags)
    lifetimes = rng.exponential(np.exp(-log_ratio * (shares - 0.05) / 0.1))
    follow_up = rng.uniform(0.1, 2, n_bags)
    fields = [lifetimes < follow_up, np.minimum(lifetimes, follow_up)]
    return cohort(seed, shares, np.rec.fromarrays(fields, names="event,time"))


def two_classes(seed: int, share_of_ill: float) -> km.Bags:
    return cohort(seed, np.repeat([0.03, share_of_ill], 10), np.repeat(["healthy", "ill"], 10))


def _compared(bags: km.Bags, seed: int) -> Differences:
    return km.compare(bags, n_permutations=199, random_state=seed)


def _names_a_false_pair(seed: int) -> bool:
    table = _compared(graded(seed, [0.03, 0.03, 0.03, 0.15], is_ordered=False), seed).contrasts
    is_null = (table["side"] != "severe") & (table["against"] != "severe")
    return bool((table["pvalue"][is_null] <= ALPHA).any())


def _print(name: str, happens: Callable[[int], bool], n_runs: int) -> None:
    row(name, n_runs, f"{np.mean([happens(seed) for seed in range(n_runs)]):.1%}")


def main() -> None:
    def differs(draw: Callable[[int], km.Bags]) -> Callable[[int], bool]:
        return lambda seed: _compared(draw(seed), seed).pvalue <= ALPHA

    def confirms(share: float) -> Callable[[int], bool]:
        first = _compared(two_classes(10**6, 0.12), 0)
        return lambda seed: first.confirm(two_classes(seed, share)).regions["confirmed"].any()

    rising = [0.03, 0.045, 0.06, 0.075]
    header("study", "runs", "share of the runs")
    _print("four grades alike: a finding", differs(lambda s: graded(s, [0.05] * 4)), 2 * N_RUNS)
    _print("a rising share: found", differs(lambda s: graded(s, rising)), N_RUNS)
    _print("the same, unordered", differs(lambda s: graded(s, rising, False)), N_RUNS)
    _print("one class of four differs: a false pair", _names_a_false_pair, N_RUNS)
    _print("survival, no link: a finding", differs(lambda s: followed(s, 0)), 2 * N_RUNS)
    _print("survival, hazard ratio 20: found", differs(lambda s: followed(s, 3)), N_RUNS)
    _print("a second cohort without the change: confirmed", confirms(0.03), 4 * N_RUNS)
    _print("with a share of 6% against 3%: confirmed", confirms(0.06), N_RUNS)
