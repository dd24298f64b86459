"""Feature maps: explicit φ with ⟨φ(x), φ(z)⟩ ≈ k(x, z), as formulas on NumPy blocks."""

from kmedist.features.base import FeatureMap, Identity, as_feature_map
from kmedist.features.nystrom import Nystrom
from kmedist.features.random_features import RandomFeatures

__all__ = ["FeatureMap", "Identity", "Nystrom", "RandomFeatures", "as_feature_map"]
