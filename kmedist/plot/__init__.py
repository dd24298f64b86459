"""Pictures of data and results.

Each function draws on ``ax``, or else on a new figure, and returns the axes. Large data is
sampled, with a fixed seed, and the axes then say so.
"""

from kmedist.plot.boundaries import decision_boundary
from kmedist.plot.conditional import densities, quantile_fan
from kmedist.plot.fitting import convergence, tuning
from kmedist.plot.held_out import confusion, residuals, roc
from kmedist.plot.points import contributions, squashed
from kmedist.plot.regions import region_map, region_profiles, region_shares
from kmedist.plot.similarity import bag_map, gram_heatmap
from kmedist.plot.survival import kaplan_meier

__all__ = [
    "bag_map",
    "confusion",
    "contributions",
    "convergence",
    "decision_boundary",
    "densities",
    "gram_heatmap",
    "kaplan_meier",
    "quantile_fan",
    "region_map",
    "region_profiles",
    "region_shares",
    "residuals",
    "roc",
    "squashed",
    "tuning",
]
