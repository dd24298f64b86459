"""Judging a model on bags that it did not see, beside baselines."""
