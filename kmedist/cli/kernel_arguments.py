"""The library's arguments for a kernel and its features, from the flags that choose them."""

from typing import TYPE_CHECKING, Any

from kmedist.cli.options import Embedding, KernelFlags
from kmedist.cli.parsing import parse_kernel, parse_numbers
from kmedist.errors import OptionError

if TYPE_CHECKING:
    from kmedist.cli.inputs import Precedent
    from kmedist.typing import FeaturesLike, KernelLike


def chosen_kernel(flags: KernelFlags) -> "KernelLike":
    """The kernel of --kernel, with any --lengthscale."""
    from kmedist.kernels import as_kernel

    kernel = parse_kernel(flags.kernel)
    if flags.lengthscale == "auto":
        return kernel
    lengths = parse_numbers("--lengthscale", flags.lengthscale)
    return as_kernel(kernel).with_params(lengthscale=lengths if len(lengths) > 1 else lengths[0])


def _chosen_features(flags: Embedding, default: str) -> "FeaturesLike | None":
    """The feature map of --features, with any --n-components. None is the exact kernel."""
    from kmedist.kernels.features import as_feature_map

    name = flags.features or default
    is_exact = name.lower() in ("exact", "none")
    if flags.n_components is None:
        return None if is_exact else name
    features = None if is_exact else as_feature_map(name)
    if features is None:
        raise OptionError("--n-components needs --features random or --features nystrom.")
    return features.with_params(n_components=flags.n_components)


def embedding_arguments(flags: Embedding, default_features: str = "auto") -> dict[str, Any]:
    """The keyword arguments that ``embed``, ``gram`` and the estimators share."""
    features = _chosen_features(flags, default_features)
    return {
        "kernel": chosen_kernel(flags),
        "features": features,
        "dtype": flags.dtype,
        "random_state": flags.seed,
    }


def gram_arguments(flags: Embedding, *inputs: "Precedent | None") -> dict[str, Any]:
    """The keyword arguments of a Gram matrix, which is exact by default.

    The library takes on any feature map that the ``inputs`` carry, even when it is asked for none.
    So an explicit --features exact is refused here.
    """
    arguments = embedding_arguments(flags, default_features="exact")
    asked_for_exact = bool(flags.features) and arguments["features"] is None
    carries_features = any(
        getattr(source, name, None) for source in inputs for name in ("features", "features_")
    )
    if asked_for_exact and carries_features:
        raise OptionError(
            "--features exact conflicts with the feature map of the embeddings or of --like."
        )
    return arguments
