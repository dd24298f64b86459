"""``embed``: bags to kernel mean embeddings."""

from typing import Any

import numpy as np

from kmedist.cluster.holding import Held
from kmedist.cluster.planning import Resources
from kmedist.data import Bags, Embeddings, as_collection
from kmedist.data.embeddings import DIMENSIONS
from kmedist.data.stored_maps import read_map
from kmedist.embedding.fitting import Probe, fit_feature_map
from kmedist.embedding.plan import plan_embedding
from kmedist.embedding.space import Space
from kmedist.errors import DataError, check_dtype, check_seed, warn
from kmedist.hashing import fingerprint
from kmedist.kernels import FeatureMap, Kernel, Linear, as_feature_map, as_kernel
from kmedist.store.location import DamagedError
from kmedist.store.writing import StoreWriter

_POOR_ERROR = 0.25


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
    data : Bags, list of (n_i, d) arrays, or (m, d) table
    kernel : "auto", name or Kernel
        "auto" is the kernel of ``like``, or else ``RBF()``.
    features : "auto", "random", "nystrom", RandomFeatures or Nystrom
        "auto" takes the map of ``like``, or else measures a few and takes the cheapest that is accurate.
    like : Embeddings or fitted model, optional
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
    >>> rng = np.random.default_rng(0)
    >>> bags = [rng.normal(size=(100, 3)) for _ in range(10)]
    >>> embeddings = embed(bags, features="random")
    >>> embeddings.values.shape, embeddings.error < 0.01
    ((10, 1024), True)
    """
    bags, seed, dtype = as_collection(data), check_seed(random_state), check_dtype(dtype)
    if not isinstance(bags, Bags):
        raise DataError(f"embed takes bags of points, but these are already {type(bags).__name__}.")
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
    # A mean keeps the precision of its data: it is not centred, so float32 could lose the signal.
    if (wanted and wanted.dtype == "float64") or (isinstance(kernel, Linear) and bags.dtype == np.float64):
        dtype = "float64"
    if store is None:
        fitted, error = _settle(bags, kernel, wanted, seed, dtype)
        values, _ = plan_embedding(bags, fitted)
        fits = Resources.current().can_hold(values.nbytes)
        return Embeddings(bags, Held(values, "Embedding") if fits else values, fitted, error)
    asked = wanted and (wanted.identity or wanted.to_json())
    job = fingerprint(bags.fingerprint(), kernel.to_json(), asked, seed, dtype)
    with StoreWriter(store, Embeddings.kind, job, overwrite) as writer:
        fitted, error = _resumed(writer) or _settle(bags, kernel, wanted, seed, dtype)
        values, checkpoint = plan_embedding(bags, fitted)
        writer.write_header(*Embeddings(bags, values, fitted, error).header())
        writer.write_blocks({"values": (values, DIMENSIONS)}, "Embedding", checkpoint)
        return Embeddings.from_store(writer.commit())


def _settle(bags: Bags, kernel: Kernel, wanted: FeatureMap | None, seed: int, dtype: str) -> tuple[FeatureMap, float]:
    if wanted is not None and wanted.is_fitted:
        bags.with_columns(None, wanted.n_columns)
        fitted = wanted.holding(kernel, dtype, **wanted.arrays)
        error, _ = Probe.of(bags, kernel, seed, dtype).errors(fitted)
    else:
        fitted, error = fit_feature_map(bags, kernel, wanted, seed, dtype)
    if error > _POOR_ERROR:
        warn(
            "poor-approximation",
            f"{fitted} is {error:.0%} off the exact kernel on this data. Use more features or a larger "
            "lengthscale; with like=, check that this data resembles the data it was fitted on.",
        )
    return fitted, error


def _resumed(writer: StoreWriter) -> tuple[FeatureMap, float] | None:
    """The map that this job began with. One fitted afresh might differ in its rounding."""
    earlier = writer.earlier_attempt()
    try:
        fitted = earlier and read_map(earlier, "features")
    except (DamagedError, KeyError, TypeError, ValueError):
        return None
    if earlier is None or not fitted or fitted.identity != earlier.attributes["space"]:
        return None
    return fitted, earlier.attributes["error"]
