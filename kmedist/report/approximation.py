"""Sentences about how far an approximate kernel is from the exact one."""

from kmedist.kernels.features import FeatureMap, Views

_FEATURE_TITLES = {"random": "random features", "nystrom": "Nyström features"}


def describe_approximation(features: FeatureMap | None, error: float) -> str:
    """Say which features stand for the kernel, and the relative error of their Gram matrix.

    Views stand for no one kernel, so there is nothing to say of them.
    """
    if isinstance(features, Views):
        return ""
    if features is None:
        return "The kernel is exact."
    title = _FEATURE_TITLES.get(features.name, "features")
    return (
        f"The kernel is approximated by {features.n_components:,} {title}. On a sample, their "
        f"Gram matrix is {_as_percentage(error)} off the exact one."
    )


def describe_level2_error(error: float) -> str:
    return f"The kernel that the solver sees is a further {_as_percentage(error)} off."


def _as_percentage(error: float) -> str:
    return "under 0.01%" if error < 1e-4 else f"{error:.2%}"
