"""Feature maps: explicit φ with ⟨φ(x), φ(z)⟩ ≈ k(x, z), as formulas on NumPy blocks."""

from kmedist.kernels.features.feature_map import FeatureMap, Identity, as_feature_map
from kmedist.kernels.features.nystrom import Nystrom
from kmedist.kernels.features.random_features import RandomFeatures
from kmedist.kernels.features.table_views import TableViews
from kmedist.kernels.features.views import Views

__all__ = [
    "FeatureMap",
    "Identity",
    "Nystrom",
    "RandomFeatures",
    "TableViews",
    "Views",
    "as_feature_map",
]
