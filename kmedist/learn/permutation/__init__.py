"""Permutation tests that allow for groups, covariates and time."""
