"""Telling mean embeddings from views, for the methods that hold only for the former.

A view is a nonlinear function of a bag's sums. So views are no mean of the points' features, and
they approximate no one kernel between points.
"""

from kmedist.errors import OptionError
from kmedist.kernels.features import as_feature_map
from kmedist.kernels.features.feature_map import is_exact
from kmedist.typing import FeaturesLike


def asks_for_views(features: "FeaturesLike | None") -> bool:
    """Whether a ``features`` argument, or a fitted map, is views."""
    feature_map = None if is_exact(features) else as_feature_map(features)
    return feature_map is not None and not feature_map.is_mean_embedding


def refuse_views(features: "FeaturesLike | None", purpose: str, remedy: str) -> None:
    """Refuse views for a ``purpose`` that needs the features of one kernel."""
    if asks_for_views(features):
        raise OptionError(
            f"{purpose} needs the features of one kernel, and views are nonlinear summaries of "
            f"whole bags under several. {remedy}"
        )
