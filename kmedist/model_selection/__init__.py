"""Folds, the choice of C, searches, calibration and cross-validation."""
