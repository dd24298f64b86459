"""Optimisers that see only blocks of a matrix."""
