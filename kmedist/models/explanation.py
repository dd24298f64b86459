"""A released import path of ``Explanation``, which ``kmedist.inspection.explanation`` defines."""

from kmedist.inspection.explanation import Explanation

__all__ = ["Explanation"]
