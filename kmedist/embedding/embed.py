"""``embed``: bags to kernel mean embeddings."""

from typing import Any

from kmedist.cluster.holding import Held
from kmedist.cluster.planning import Resources
from kmedist.data import Distributions, Embeddings, as_collection
from kmedist.data.space import Space
from kmedist.embedding.fitting import Probe, fit_feature_map, precision_for, warn_of_poor_features
from kmedist.embedding.plan import plan_embedding
from kmedist.errors import DataError, check_dtype, check_seed
from kmedist.hashing import fingerprint
from kmedist.kernels import FeatureMap, Kernel, as_feature_map, as_kernel
from kmedist.store.location import DamagedError
from kmedist.store.writing import StoreWriter


def embed(
    data: Any,
    *,
    kernel: Any = "auto",
    features: Any = "auto",
    like: Any = None,
    store: Any = None,
    overwrite: bool = False,
    random_state: Any = 0,
    dtype: Any = "float32",
) -> Embeddings:
    """Compute the kernel mean embedding of each bag.

    Parameters
    ----------
    data : Bags, Gaussians, list of (n_i, d) arrays, or (m, d) table
    kernel : "auto", name or Kernel
        "auto" is the kernel of ``like``, or else ``RBF()``.
    features : "auto", "random", "nystrom", RandomFeatures or Nystrom
        "auto" takes the map of ``like``, or else measures a few and takes the cheapest that is accurate.
    like : Embeddings, Gram or fitted model, optional
        Reuse its fitted kernel and feature map, so that the results can be compared.
    store : path or URL, optional
        Write a Zarr store. Running the same job again computes only what is missing.
        Without it, the result stays in the workers' memory.
    overwrite : bool
        Replace the result of a different job at ``store``, once this one has succeeded.
    random_state : int
    dtype : {"float32", "float64"}
        The least precision of the inner loops and the result. Sums are always kept in float64.

    Returns
    -------
    Embeddings
        With ``values`` of shape (m, D).

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> bags = [rng.normal(size=(100, 3)) for _ in range(10)]
    >>> embeddings = embed(bags, features="random")
    >>> embeddings.values.shape, embeddings.error < 0.01
    ((10, 1024), True)
    """
    bags, seed, dtype = as_collection(data), check_seed(random_state), check_dtype(dtype)
    if not isinstance(bags, Distributions):
        raise DataError(f"embed takes bags or Gaussians, not a result such as {bags}.")
    wanted = as_feature_map(features)
    if like is not None:
        space = Space.of(like)
        space.check_options(kernel, features)
        bags, kernel, wanted = (
            bags.with_columns(space.columns, space.n_columns),
            space.kernel,
            space.features or wanted,
        )
    kernel = as_kernel(kernel, wanted.kernel if wanted else None)
    dtype = "float64" if wanted and wanted.dtype == "float64" else precision_for(bags, kernel, dtype)
    if store is None:
        space, error = _settle(bags, kernel, wanted, seed, dtype)
        warn_of_poor_features(space.features, error)
        values, _ = plan_embedding(bags, space.features)
        fits = Resources.current().can_hold(values.nbytes)
        return Embeddings(bags, Held(values, "Embedding") if fits else values, space, error)
    asked = wanted and (wanted.identity or wanted.to_json())
    job = fingerprint(bags.fingerprint(), kernel.to_json(), asked, seed, dtype)
    with StoreWriter(store, Embeddings.kind, job, overwrite) as writer:
        space, error = _resumed(writer) or _settle(bags, kernel, wanted, seed, dtype)
        warn_of_poor_features(space.features, error)
        values, checkpoint = plan_embedding(bags, space.features)
        writer.write_header(*Embeddings(bags, values, space, error).header())
        writer.write_blocks({"values": (values, Embeddings.dimensions)}, "Embedding", checkpoint)
        return Embeddings.from_store(writer.commit())


def _settle(
    bags: Distributions, kernel: Kernel, wanted: FeatureMap | None, seed: int, dtype: str
) -> tuple[Space, float]:
    if wanted is not None and wanted.is_fitted:
        bags.with_columns(None, wanted.n_columns)
        fitted = wanted.holding(kernel, dtype, **wanted.arrays)
        error, _ = Probe.of(bags, kernel, seed, dtype).errors(fitted)
    else:
        fitted, error, _ = fit_feature_map(bags, kernel, wanted, seed, dtype)
    return Space(fitted.kernel, fitted, bags.columns, bags.n_columns), error


def _resumed(writer: StoreWriter) -> tuple[Space, float] | None:
    """The map that this job began with. One fitted afresh might differ in its rounding."""
    if (earlier := writer.earlier_attempt()) is None:
        return None
    try:
        space = Space.from_store(earlier)
    except (DamagedError, KeyError, TypeError, ValueError):
        return None
    return (space, earlier.attributes["error"]) if space.identity == earlier.attributes["space"] else None
