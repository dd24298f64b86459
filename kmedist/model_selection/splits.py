"""Folds that keep groups together and spread each class evenly."""

import numpy as np


def assign_folds(
    codes: np.ndarray, groups: np.ndarray | None, n_folds: int, seed: int
) -> np.ndarray:
    """Each bag's fold. Groups are dealt out class by class, largest first, to the emptiest fold."""
    rng = np.random.default_rng(seed)
    if groups is None:
        shuffled = rng.permutation(len(codes))
        folds = np.empty(len(codes), np.int64)
        folds[shuffled[np.argsort(codes[shuffled], kind="stable")]] = (
            np.arange(len(codes)) % n_folds
        )
        return folds
    _, owner = np.unique(groups, return_inverse=True)
    counts = np.zeros((owner.max() + 1, codes.max() + 1))
    np.add.at(counts, (owner, codes), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    shuffled = rng.permutation(len(counts))
    filled, group_folds = np.zeros((n_folds, counts.shape[1])), np.empty(len(counts), np.int64)
    for group in shuffled[np.argsort(-shares[shuffled].max(axis=1), kind="stable")]:
        fold = group_folds[group] = np.argmin(
            filled @ shares[group] + 1e-9 * shares[group].max() * filled.sum(axis=1)
        )
        filled[fold] += shares[group]
    return group_folds[owner]


def independent_counts(codes: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """For each class, how many groups (or, without groups, bags) have it."""
    if groups is None:
        return np.bincount(codes)
    return np.bincount(
        np.unique(np.stack([codes, np.unique(groups, return_inverse=True)[1]]), axis=1)[0]
    )
