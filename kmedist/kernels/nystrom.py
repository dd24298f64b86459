"""A released import path of ``Nystrom``, which ``kmedist.features.nystrom`` defines."""

from kmedist.features.nystrom import Nystrom

__all__ = ["Nystrom"]
