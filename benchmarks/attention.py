"""The automatic SMM beside a gated-attention network, on patches and genes, on one thread a side.

KMEDIST_DATA names a folder with usps/, for the patches. KMEDIST_SEEDS sets how many studies of
each kind are drawn.
"""

import copy
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import kmedist as km
from benchmarks.measuring import header, one_thread, row
from benchmarks.wide_data import Study, genes, patches

N_SEEDS = int(os.environ.get("KMEDIST_SEEDS", 1))
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)
N_COMPONENTS = 64
# Standard scores are clipped here, as is usual for genes.
REACH = 10
HIDDEN_WIDTH = 128
ATTENTION_WIDTH = 64
DROPOUT = 0.25
LEARNING_RATE = 5e-4
WEIGHT_DECAY = 1e-4
VALIDATION_SHARE = 0.2
# The loss may stay level for some epochs before the attention finds the key points.
MIN_EPOCHS = 20
PATIENCE = 10
MAX_EPOCHS = 100

BagList = list[np.ndarray]


class Scorers(NamedTuple):
    """A fitted model's functions that score some bags, and each bag's points."""

    bags: Callable[[BagList], np.ndarray]
    points: Callable[[BagList], BagList]


Method = Callable[[BagList, np.ndarray], Scorers]


class GatedAttention(nn.Module):
    """The network of Ilse, Tomczak and Welling (2018), on one hidden layer as in CLAM."""

    def __init__(self, n_columns: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            nn.Linear(n_columns, HIDDEN_WIDTH), nn.ReLU(), nn.Dropout(DROPOUT)
        )
        self.content = nn.Linear(HIDDEN_WIDTH, ATTENTION_WIDTH)
        self.gate = nn.Linear(HIDDEN_WIDTH, ATTENTION_WIDTH)
        self.attend = nn.Linear(ATTENTION_WIDTH, 1)
        self.classify = nn.Linear(HIDDEN_WIDTH, 1)

    def forward(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Give a bag's logit, and its points' attention before the softmax."""
        hidden = self.encode(points)
        attention = self.attend(self.content(hidden).tanh() * self.gate(hidden).sigmoid())[:, 0]
        return self.classify(attention.softmax(0) @ hidden)[0], attention


def fit_inputs(bags: BagList, n_components: int | None) -> Callable[[np.ndarray], torch.Tensor]:
    """Fit the step that standardises a bag, and perhaps takes its whitened principal components."""
    points = np.vstack(bags)
    center = points.mean(axis=0)
    spreads = points.std(axis=0) + 1e-6

    def standardise(bag: np.ndarray) -> np.ndarray:
        return np.clip((bag - center) / spreads, -REACH, REACH)

    if n_components is None:
        return lambda bag: torch.from_numpy(standardise(bag))
    pca = PCA(n_components, whiten=True, random_state=0).fit(standardise(points))
    return lambda bag: torch.from_numpy(pca.transform(standardise(bag)))


def train(bags: list[torch.Tensor], labels: np.ndarray) -> GatedAttention:
    """Train by Adam on a bag at a time, and keep the epoch with the least validation loss."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    targets = torch.tensor(labels, dtype=torch.float32)
    trained, validated = train_test_split(
        np.arange(len(bags)), test_size=VALIDATION_SHARE, stratify=labels, random_state=0
    )
    network = GatedAttention(bags[0].shape[1])
    optimizer = torch.optim.Adam(
        network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    best = network
    losses = []
    for epoch in range(1, MAX_EPOCHS + 1):
        network.train()
        for i in rng.permutation(trained):
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(network(bags[i])[0], targets[i]).backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            logits = torch.stack([network(bags[i])[0] for i in validated])
        losses.append(binary_cross_entropy_with_logits(logits, targets[validated]).item())
        epochs_since_best = np.argmin(losses[::-1])
        if epochs_since_best == 0:
            best = copy.deepcopy(network)
        if epoch >= MIN_EPOCHS and epochs_since_best >= PATIENCE:
            break
    return best.requires_grad_(False)


def attention(bags: BagList, labels: np.ndarray, n_components: int | None = None) -> Scorers:
    as_input = fit_inputs(bags, n_components)
    network = train([as_input(bag) for bag in bags], labels)
    return Scorers(
        bags=lambda new: np.array([network(as_input(bag))[0].item() for bag in new]),
        points=lambda new: [network(as_input(bag))[1].numpy() for bag in new],
    )


def automatic(bags: BagList, labels: np.ndarray) -> Scorers:
    model = km.AutoSMMClassifier().fit(bags, labels)

    def score_points(new: BagList) -> BagList:
        by_bag = model.explain(new).points.groupby("id", sort=False, observed=True)
        return [points.sort_values("point")["score"].to_numpy() for _, points in by_bag]

    return Scorers(model.decision_function, score_points)


def cross_validate(method: Method, study: Study) -> tuple[float, float, float]:
    """Give the folds' mean AUROC, the key points' mean AUROC, and the CPU seconds in all.

    Key points are ranked within each held-out positive bag. The time is for fitting and for
    scoring bags. Every step is fitted again in each fold, and every method gets the same folds.
    """
    bags, labels, keys = study
    bag_aurocs = []
    key_aurocs = []
    seconds = 0.0
    for trained, tested in FOLDS.split(labels, labels):
        began = time.process_time()
        scorers = method([bags[i] for i in trained], labels[trained])
        scores = scorers.bags([bags[i] for i in tested])
        seconds += time.process_time() - began
        bag_aurocs.append(roc_auc_score(labels[tested], scores))
        positives = [i for i in tested if labels[i] and keys[i].any()]
        point_scores = scorers.points([bags[i] for i in positives])
        key_aurocs += map(roc_auc_score, [keys[i] for i in positives], point_scores)
    return float(np.mean(bag_aurocs)), float(np.mean(key_aurocs)), seconds


def evaluate_together(study: Study) -> tuple[float, float]:
    """Give the AUROC and CPU seconds of ``evaluate``, whose folds share all that uses no labels."""
    began = time.process_time()
    result = km.evaluate(
        km.AutoSMMClassifier(), study.bags, study.labels, folds=FOLDS, baselines=[]
    )
    return result.metrics["roc_auc"], time.process_time() - began


def main() -> None:
    kinds: dict[str, Callable[[int], Study]] = {"genes": genes}
    if folder := os.environ.get("KMEDIST_DATA"):
        kinds["patches"] = partial(patches, Path(folder, "usps"))
    else:
        print("The patches are skipped, since KMEDIST_DATA is not set.\n")
    methods: dict[str, Method] = {
        "automatic SMM": automatic,
        "attention": attention,
        f"attention on {N_COMPONENTS} components": partial(attention, n_components=N_COMPONENTS),
    }
    torch.set_num_threads(1)
    # Subnormal numbers would slow the network down unfairly.
    torch.set_flush_denormal(True)
    with one_thread():
        # Neither side's time includes compiling or importing.
        small = genes(seed=0, n_genes=100, n_bags=12, n_cells=30)
        for method in methods.values():
            method(small.bags, small.labels).bags(small.bags)
        header("data", "method", "AUROC of bags", "AUROC of key points", "CPU time")
        for kind, draw in kinds.items():
            studies = [draw(seed) for seed in range(N_SEEDS)]
            for name, method in methods.items():
                results = [cross_validate(method, study) for study in studies]
                of_bags, of_keys, seconds = np.mean(results, axis=0)
                row(kind, name, f"{of_bags:.3f}", f"{of_keys:.3f}", f"{seconds:.1f} s")
            of_bags, seconds = np.mean([evaluate_together(study) for study in studies], axis=0)
            row(kind, "automatic SMM, by `evaluate`", f"{of_bags:.3f}", "", f"{seconds:.1f} s")
