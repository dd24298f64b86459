"""Explaining a score by its points and columns."""
