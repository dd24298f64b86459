"""How often ``compare`` reports anything at the 5% level, where the label tells nothing."""

import os
import warnings

import numpy as np
import pandas as pd

import kmedist as km
from benchmarks.measuring import header, row

N_RUNS = int(os.environ.get("KMEDIST_RUNS", 200))
N_PEOPLE = 30
N_POINTS = 60

# Bags, and the covariate to adjust for.
Case = tuple[km.Bags, str | None]


def bags_about(
    centres: np.ndarray,
    rng: np.random.Generator,
    sizes: int | np.ndarray = N_POINTS,
    **table: object,
) -> km.Bags:
    """Skewed points about each centre, a tenth of them in a second population."""
    sizes = np.broadcast_to(sizes, len(centres))
    points = rng.gamma(4, 0.5, (sizes.sum(), 3)) + np.repeat(centres, sizes, axis=0)
    points[rng.random(len(points)) < 0.1, 0] += 5
    return km.Bags(points, np.r_[0, np.cumsum(sizes)], **table)


def people(rng: np.random.Generator, spread: float = 0.4) -> np.ndarray:
    return rng.normal(0, spread, (N_PEOPLE, 3))


def shuffled_labels(rng: np.random.Generator) -> Case:
    return bags_about(people(rng), rng, labels=rng.permutation(N_PEOPLE) % 3), None


def replicates(rng: np.random.Generator) -> Case:
    """The ill have one bag each, and the others three."""
    is_ill = np.arange(N_PEOPLE) < 10
    person = np.repeat(np.arange(N_PEOPLE), np.where(is_ill, 1, 3))
    centres = people(rng)[person] + rng.normal(0, 0.2, (len(person), 3))
    return bags_about(centres, rng, labels=is_ill[person], groups=person), None


def pairs(rng: np.random.Generator) -> Case:
    person = np.repeat(np.arange(N_PEOPLE // 2), 2)
    centres = people(rng, 1.0)[person] + people(rng, 0.1)
    return bags_about(centres, rng, labels=np.arange(N_PEOPLE) % 2, groups=person), None


def batch(rng: np.random.Generator) -> Case:
    batches = np.arange(N_PEOPLE) % 3
    labels = rng.random(N_PEOPLE) < np.array([0.15, 0.5, 0.85])[batches]
    meta = pd.DataFrame({"batch": np.array(list("ABC"))[batches]})
    return bags_about(people(rng, 0.2) + batches[:, None], rng, labels=labels, meta=meta), "batch"


def age(rng: np.random.Generator) -> Case:
    ages = rng.uniform(20, 80, N_PEOPLE)
    labels = rng.random(N_PEOPLE) < 1 / (1 + np.exp((50 - ages) / 10))
    centres = people(rng, 0.2) + (ages[:, None] / 50) ** 2
    return bags_about(centres, rng, labels=labels, meta=pd.DataFrame({"age": ages})), "age"


def sizes(rng: np.random.Generator) -> Case:
    is_ill = np.arange(N_PEOPLE) < 10
    counts = rng.integers(10, 30, N_PEOPLE) * np.where(is_ill, 1, 10)
    return bags_about(people(rng, 0.0), rng, counts, labels=is_ill), None


NULLS = {
    "shuffled labels, in three classes": shuffled_labels,
    "replicates, more of them in one class": replicates,
    "pairs": pairs,
    "a batch drives the label and the points": batch,
    "age drives the label and the points": age,
    "one class's bags are ten times as large": sizes,
}


def finds_anything(bags: km.Bags, covariates: str | None, seed: int) -> bool | None:
    """None if the study is refused, as when a draw's ages all but tell its labels."""
    try:
        result = km.compare(bags, covariates=covariates, n_permutations=199, random_state=seed)
    except km.KmedistError:
        return None
    return min([result.pvalue, *result.columns["pvalue"], *result.regions["pvalue"]]) <= 0.05


def main() -> None:
    warnings.simplefilter("ignore")
    header("null", f"refused, of {N_RUNS}", "others with any finding", "unadjusted, of 20")
    for name, make in NULLS.items():
        cases = [make(np.random.default_rng(seed)) for seed in range(N_RUNS)]
        found = [finds_anything(*case, seed) for seed, case in enumerate(cases)]
        unadjusted = ""
        if cases[0][1]:
            unadjusted = sum(finds_anything(bags, None, 0) for bags, _ in cases[:20])
        tested = [each for each in found if each is not None]
        row(name, found.count(None), f"{np.mean(tested):.1%}", unadjusted)
