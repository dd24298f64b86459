"""The conditional-embedding regressor."""
