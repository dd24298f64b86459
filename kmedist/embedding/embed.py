"""``embed``: bags to kernel mean embeddings."""

import logging
from typing import Any

from kmedist.cluster.persist import Persisted
from kmedist.cluster.planning import Resources
from kmedist.data import Distributions, Embeddings, as_collection
from kmedist.data.append import base_for, continued, existing
from kmedist.data.provenance import inputs_of
from kmedist.data.recipes import recipe_of
from kmedist.data.space import Space
from kmedist.embedding.feature_selection import warn_of_poor_features
from kmedist.embedding.plan import plan_embedding
from kmedist.embedding.space import fit_space, kernel_and_precision
from kmedist.errors import DataError, OptionError, StorageError, StoreError, check_dtype, check_seed
from kmedist.features import FeatureMap, as_feature_map
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel
from kmedist.store.generation import Generation, open_store
from kmedist.store.location import DamagedError
from kmedist.store.writer import StoreWriter

log = logging.getLogger("kmedist")


def embed(
    data: Any,
    *,
    kernel: Any = "auto",
    features: Any = "auto",
    like: Any = None,
    store: Any = None,
    overwrite: bool = False,
    append: bool = False,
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
        Write a Zarr store. Running the same job again computes only what is missing, also after
        bags have been appended to the store that ``data`` was loaded from.
        Without it, the result stays in the workers' memory.
    overwrite : bool
        Replace the result of a different job at ``store``, once this one has succeeded.
    append : bool
        Add these bags to the embeddings at ``store``, with its feature map, and return them all.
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
    if append and (overwrite or store is None):
        raise OptionError(
            "append needs a store, and keeps what it has. Give store=, and leave out overwrite."
        )
    wanted, source = as_feature_map(features), bags.stored
    earlier = existing(store, Embeddings.kind) if append else None
    for fixed in filter(None, (like, earlier and Embeddings.from_store(earlier))):
        space = Space.of(fixed)
        space.check_options(kernel, wanted or "auto")
        bags = bags.read_as(recipe_of(fixed)).with_columns(space.columns, space.n_columns)
        kernel, wanted = space.kernel, space.features or wanted
    kernel, dtype = kernel_and_precision(bags, kernel, wanted, dtype)
    if store is None:
        space, error = settle_space(bags, kernel, wanted, seed, dtype)
        warn_of_poor_features(space.features, error)
        values, _ = plan_embedding(bags, space.features)
        fits = Resources.current().can_hold(values.nbytes)
        return Embeddings(bags, Persisted(values, "Embedding") if fits else values, space, error)
    asked = wanted and (wanted.identity or wanted.to_json())
    options = fingerprint(kernel.to_json(), asked, seed, dtype)
    job = fingerprint(bags.fingerprint(), options)
    base, is_there = base_for(earlier, job)
    if is_there:
        return Embeddings.from_store(open_store(store))
    if base is not None:
        bags = bags.with_table(continued(bags.table, Embeddings.from_store(base).table, base.store))
    elif (
        source and not (append or overwrite) and (base := _of_earlier_bags(store, source, options))
    ):
        begun = Embeddings.from_store(base)
        bags, kernel, wanted = bags[len(begun) :], begun.kernel, begun.features
        log.info("Embedding the %s bags that were appended.", f"{len(bags):,}")
    with StoreWriter(
        store, Embeddings.kind, job, overwrite, base, inputs=inputs_of(bags, like)
    ) as writer:
        space, error = _resumed(writer) or settle_space(bags, kernel, wanted, seed, dtype)
        warn_of_poor_features(space.features, error)
        values, checkpoint = plan_embedding(bags, space.features)
        attributes, arrays = Embeddings(bags, values, space, error).header()
        covered = source.name if source and not append else None
        writer.write_header(attributes | {"source": covered, "options": options}, arrays)
        writer.write_blocks({"values": (values, Embeddings.dimensions)}, "Embedding", checkpoint)
        return Embeddings.from_store(writer.commit())


def _of_earlier_bags(store: Any, source: Generation, options: str) -> Generation | None:
    """This same job's result from before bags were appended to its source."""
    try:
        stored = source.base and existing(store, Embeddings.kind)
    except StorageError:
        raise
    except StoreError:
        return None
    states = {part.name for part in source.lineage[:-1]}
    if stored and stored.attributes.get("source") == source.name:
        stored = stored.base
    is_ours = (
        stored
        and stored.attributes.get("source") in states
        and stored.attributes["options"] == options
    )
    return stored if is_ours else None


def settle_space(
    bags: Distributions, kernel: Kernel, wanted: FeatureMap | None, seed: int, dtype: str
) -> tuple[Space, float]:
    fitted = fit_space(bags, kernel, wanted or "auto", seed=seed, dtype=dtype)  # SHIM
    return fitted.space, fitted.error.gram


def _resumed(writer: StoreWriter) -> tuple[Space, float] | None:
    """The map that this job began with. One fitted afresh might differ in its rounding."""
    if (earlier := writer.earlier_attempt()) is None:
        return None
    try:
        space = Space.from_store(earlier)
    except (DamagedError, KeyError, TypeError, ValueError):
        return None
    return (
        (space, earlier.attributes["error"])
        if space.identity == earlier.attributes["space"]
        else None
    )
