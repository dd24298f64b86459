"""A released import path of ``Table``, which ``kmedist.data.table`` defines."""

from kmedist.data.table import Table

__all__ = ["Table"]
