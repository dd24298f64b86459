"""Power and level of ``compare(within=)``, beside pseudobulk and a paired test of medians.

The rivals test each column in each type, with Holm's correction, so all control the same error.
"""

import os
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

import kmedist as km
from benchmarks.measuring import header, row

N_RUNS = int(os.environ.get("KMEDIST_RUNS", 100))
ALPHA = 0.05
Found = set[tuple[str, str]]


def gene_cohort(
    seed: int,
    fold: float = 4.0,
    n_genes: int = 2000,
    n_raised: int = 30,
    sides: tuple[int, int] = (20, 20),
    n_cells: int = 150,
    depletion: float = 1.0,
) -> pd.DataFrame:
    """Draw counts of six cell types. In the ill, half the cells of t0 raise the first genes.

    The ill also have ``depletion`` times fewer cells of t0, which changes no gene within it.
    """
    profiles = np.random.default_rng(0)
    levels = np.exp(profiles.normal(-1.5, 1.2, n_genes) + profiles.normal(0, 0.5, (6, n_genes)))
    levels[:, :n_raised] = 1.0
    rng = np.random.default_rng([seed, 1])
    donors = []
    for donor, is_ill in enumerate(np.repeat([False, True], sides)):
        shares = rng.dirichlet(np.full(6, 10))
        shares[0] /= depletion if is_ill else 1
        types = rng.choice(6, n_cells, p=shares / shares.sum())
        means = levels[types] * np.exp(rng.normal(0, 0.15, n_genes))
        means[is_ill & (types == 0) & (rng.random(n_cells) < 0.5), :n_raised] *= fold
        depths = np.exp(rng.normal(0, 0.3) + rng.normal(0, 0.35, (n_cells, 1)))
        counts = pd.DataFrame(rng.poisson(means * depths).astype(np.float32)).add_prefix("g")
        facts = {"donor": f"d{seed}-{donor}", "status": "ill" if is_ill else "healthy"}
        facts_by_cell = pd.DataFrame({"type": [f"t{i}" for i in types], **facts})
        donors.append(pd.concat([counts, facts_by_cell], axis=1))
    return pd.concat(donors, ignore_index=True)


def read_genes(cells: pd.DataFrame) -> km.Bags:
    return km.read_bags(cells, bag="donor", label="status", keep="type", transform="lognorm")


def paired_cohort(
    seed: int, shift: float, n_pairs: int = 10, n_markers: int = 12, n_cells: int = 500
) -> pd.DataFrame:
    """Draw eight populations, before and after. After, m0 is higher in t0, which is 5% of cells."""
    centres = np.random.default_rng(0).normal(0, 2, (8, n_markers))
    rng = np.random.default_rng([seed, 2])
    samples = []
    for person in range(n_pairs):
        own = centres + rng.normal(0, 0.4, centres.shape)
        shares = rng.dirichlet(50 * np.r_[0.05, np.full(7, 0.95 / 7)])
        for visit in ("before", "after"):
            types = rng.choice(8, n_cells, p=shares)
            means = own + rng.normal(0, 0.1, centres.shape)
            means[0, 0] += shift * (visit == "after")
            values = pd.DataFrame(rng.normal(means[types], 0.7)).add_prefix("m")
            facts = {"sample": f"{person} {visit}", "person": f"p{person}", "visit": visit}
            samples.append(values.assign(type=[f"t{i}" for i in types], **facts))
    return pd.concat(samples, ignore_index=True)


def read_pairs(cells: pd.DataFrame) -> km.Bags:
    return km.read_bags(cells, bag="sample", label="visit", group="person", keep="type")


def by_kmedist(bags: km.Bags, seed: int, n_permutations: int = 399) -> Found:
    result = km.compare(bags, within="type", n_permutations=n_permutations, random_state=seed)
    return set(zip(result.changed_within["category"], result.changed_within["column"], strict=True))


def by_pseudobulk(cells: pd.DataFrame) -> Found:
    """Sum each donor's counts in each type, and t-test the logs of the counts per 10,000."""
    sums = cells.groupby(["type", "status", "donor"]).sum()
    logs = np.log1p(1e4 * sums.div(sums.sum(axis=1), axis=0))
    pvalues = {
        name: stats.ttest_ind(logs.loc[name, "ill"], logs.loc[name, "healthy"]).pvalue
        for name in cells["type"].unique()
    }
    return _by_holm(pd.DataFrame(pvalues, index=sums.columns))


def by_paired_medians(cells: pd.DataFrame) -> Found:
    """Take each sample's median of each marker in each type, and t-test the persons' changes."""
    medians = cells.drop(columns="sample").groupby(["visit", "type", "person"]).median()
    changes = (medians.loc["after"] - medians.loc["before"]).dropna()
    pvalues = {
        name: stats.ttest_1samp(changes.loc[name], 0).pvalue for name in cells["type"].unique()
    }
    return _by_holm(pd.DataFrame(pvalues, index=medians.columns))


def _by_holm(pvalues: pd.DataFrame) -> Found:
    ordered = pvalues.unstack().dropna().sort_values()
    passes = ordered * np.arange(len(ordered), 0, -1) <= ALPHA
    return set(ordered.index[passes.cummin()])


def _measure(
    name: str,
    draw: Callable[[int], pd.DataFrame],
    planted: Found,
    n_runs: int,
    is_paired: bool = False,
) -> None:
    """Print the mean number of planted changes found, and the share of runs with a false one."""
    counts = []
    for seed in range(n_runs):
        cells = draw(seed)
        bags = read_pairs(cells) if is_paired else read_genes(cells)
        rival = by_paired_medians(cells) if is_paired else by_pseudobulk(cells)
        both = (by_kmedist(bags, seed), rival)
        # Raising some genes lowers the others' shares of a cell's counts, which is a real change.
        exempt = {"t0"} if planted and not is_paired else set()
        counts.append(
            [
                (len(found & planted), any(kind not in exempt for kind, _ in found - planted))
                for found in both
            ]
        )
    found, false = np.mean(counts, axis=0).T
    hits = [f"{count:.2f} of {len(planted)}" if planted else "" for count in found]
    row(name, n_runs, *hits, *(f"{share:.1%}" for share in false))


def main() -> None:
    header("cohort", "runs", "found", "by the rival", "runs with a false one", "by the rival")
    genes = {("t0", f"g{i}") for i in range(30)}
    few = max(1, N_RUNS // 20)
    _measure("2,000 genes, 30 raised fourfold", gene_cohort, genes, few)
    _measure("the same, 2.5-fold", partial(gene_cohort, fold=2.5), genes, few)
    null = partial(gene_cohort, fold=1.0, n_genes=60)
    _measure("60 genes, none raised", null, set(), 2 * N_RUNS)
    depleted = partial(null, sides=(30, 10), depletion=8.0)
    _measure("the same, 10 ill of 40, with an eighth of t0", depleted, set(), 2 * N_RUNS)
    for shift in (0.0, 0.4, 0.6):
        planted = {("t0", "m0")} if shift else set()
        draw = partial(paired_cohort, shift=shift)
        _measure(f"10 pairs, shift {shift}", draw, planted, N_RUNS * (1 if shift else 2), True)
