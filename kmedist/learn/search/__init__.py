"""Tuning an SMM on one kernel by cross-validation."""
