"""``embed``: computing each bag's kernel mean embedding, in memory or into a store."""

import logging
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from kmedist.compute.persist import Persisted
from kmedist.compute.planning import Resources
from kmedist.compute.progress import Stage
from kmedist.data import Distributions, Embeddings
from kmedist.data.append import base_for, continue_table, open_append_target
from kmedist.data.collection import inputs_of
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.data.sampling import limit_sizes
from kmedist.data.space import Space, conform
from kmedist.embedding.space_fitting import fit_space, kernel_and_precision, warn_of_poor_features
from kmedist.errors import DataError, OptionError, StorageError, StoreError, check_dtype, check_seed
from kmedist.hashing import fingerprint
from kmedist.kernels import Kernel
from kmedist.kernels.features import FeatureMap, as_feature_map
from kmedist.read.open import as_collection
from kmedist.store.checkpoints import compute_resumably, keeps_checkpoints
from kmedist.store.generation import Generation, open_store
from kmedist.store.location import DamagedError
from kmedist.store.writer import StoreWriter
from kmedist.typing import DataLike, FeaturesLike, KernelLike, PathLike, Seed

log = logging.getLogger("kmedist")
_STAGE = Stage("Embedding", is_long=True)
# A job that keeps checkpoints brings embeddings up to this size to the client, which saves them.
_MAX_CHECKPOINTED_BYTES = 64 * 2**20


@runtime_checkable
class _LimitsSizes(Protocol):
    """A fitted model, which may count only ``size_limit_`` of each bag's points."""

    size_limit_: int | None


def embed(
    data: DataLike,
    *,
    kernel: KernelLike = "auto",
    features: FeaturesLike = "auto",
    like: object = None,
    store: PathLike | None = None,
    overwrite: bool = False,
    append: bool = False,
    random_state: Seed = 0,
    dtype: DTypeLike = "float32",
) -> Embeddings:
    """Compute the kernel mean embedding of each bag.

    Parameters
    ----------
    data : Bags, Gaussians, list of (n_i, d) arrays, or (m, d) table
    kernel : "auto", name or Kernel
        "auto" is the kernel of ``like``, or else ``RBF()``.
    features : "auto", "random", "nystrom", "views", RandomFeatures or Nystrom
        "auto" takes the map of ``like``, or else measures a few and takes the cheapest that is
        accurate. "views" gives the several embeddings that ``AutoSMMClassifier`` learns from, side
        by side. They choose their own kernels, and approximate none, so their ``error`` is 0.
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
    bags = as_collection(data, like)
    seed = check_seed(random_state)
    precision = check_dtype(dtype)
    if not isinstance(bags, Distributions):
        raise DataError(f"embed takes bags or Gaussians, not a result such as {bags}.")
    if isinstance(like, _LimitsSizes):
        bags = limit_sizes(bags, like.size_limit_)
    if append and (overwrite or store is None):
        raise OptionError(
            "append needs a store, and keeps what it has. Give store=, and leave out overwrite."
        )
    feature_map = as_feature_map(features)
    source = None if append else bags.stored
    earlier = open_append_target(store, Embeddings.kind) if store is not None and append else None
    fixed_results = [] if like is None else [like]
    if earlier is not None:
        fixed_results.append(Embeddings.from_store(earlier))
    for result in fixed_results:
        space = Space.from_result(result)
        space.check_options(kernel, feature_map or "auto")
        bags = conform(bags, space)
        kernel = space.kernel
        feature_map = space.features or feature_map
    kernel, precision = kernel_and_precision(bags, kernel, feature_map, precision)
    request = _SpaceRequest(kernel, feature_map, seed, precision)
    if store is None:
        return _embed_in_memory(bags, request)
    return _embed_to_store(
        bags, request, store, earlier, like=like, source=source, overwrite=overwrite
    )


def embed_bags(
    bags: Distributions,
    *,
    kernel: KernelLike = "auto",
    features: FeaturesLike = "auto",
    seed: int = 0,
    dtype: str = "float32",
) -> Embeddings:
    """Embed an open collection in memory, without converting or conforming it.

    The options are those of ``embed``. To embed in an existing space, pass that space's kernel and
    feature map, with bags that already have its columns.
    """
    feature_map = as_feature_map(features)
    kernel, dtype = kernel_and_precision(bags, kernel, feature_map, dtype)
    return _embed_in_memory(bags, _SpaceRequest(kernel, feature_map, seed, dtype))


def plan_embedding(bags: Distributions, features: FeatureMap) -> tuple[da.Array, da.Array | None]:
    """Plan the embedding of some bags under a fitted feature map, and compute nothing.

    Returns the lazy (bags, features) matrix, in regular chunks. If some bags span many chunks, also
    returns the array of their partial sums, which a store keeps so that it can resume.
    """
    reduction = BagReduction(
        partial=features.sums,
        finish=features.finish,
        width=features.n_components,
        dtype=features.dtype,
        partial_width=features.sum_width,
        max_bags=features.max_bags_at_once,
    )
    reduced = reduce_bags(bags, reduction, streamed=True)
    return reduced.values, reduced.checkpoint


@dataclass(frozen=True)
class _SpaceRequest:
    """The checked arguments that a job's space is fitted from. ``features=None`` chooses a map."""

    kernel: Kernel
    features: FeatureMap | None
    seed: int
    dtype: str

    def fingerprint(self) -> str:
        """Hash the arguments, so that a store can tell whether it holds this job's result."""
        features = None
        if self.features is not None:
            features = self.features.identity or self.features.to_json()
        return fingerprint(self.kernel.to_json(), features, self.seed, self.dtype)

    def fit(self, bags: Distributions) -> tuple[Space, float]:
        """Fit the space to ``bags``. Return it with its feature map's relative error on them."""
        features = self.features or "auto"
        fitted = fit_space(bags, self.kernel, features, seed=self.seed, dtype=self.dtype)
        return fitted.space, fitted.error.gram


def _embed_in_memory(bags: Distributions, request: _SpaceRequest) -> Embeddings:
    """Compute embeddings into the workers' memory, or leave them lazy if they would not fit."""
    space, error = request.fit(bags)
    warn_of_poor_features(space.features, error)
    values, _ = plan_embedding(bags, space.features)
    if keeps_checkpoints() and values.nbytes <= _MAX_CHECKPOINTED_BYTES:
        rows = compute_resumably(values, _STAGE, lambda: (space.identity, bags.fingerprint()))
        return Embeddings(bags, Persisted(da.from_array(rows, values.chunks)), space, error)
    if Resources.current().can_hold(values.nbytes):
        return Embeddings(bags, Persisted(values, _STAGE), space, error)
    return Embeddings(bags, values, space, error)


def _embed_to_store(
    bags: Distributions,
    request: _SpaceRequest,
    store: PathLike,
    appended_to: Generation | None,
    *,
    like: object,
    source: Generation | None,
    overwrite: bool,
) -> Embeddings:
    """Write embeddings to ``store``, computing only those that it lacks.

    ``appended_to`` is the store's current result, if the user asked to append to it. ``source`` is
    the store that the bags were loaded from: if that was appended to since this job last ran, the
    feature map is kept, and unless rows joined earlier bags, just the new bags are embedded.
    """
    options = request.fingerprint()
    job = fingerprint(bags.fingerprint(), options)
    base, is_stored = base_for(appended_to, job)
    if is_stored:
        return Embeddings.from_store(open_store(store))
    if base is not None:
        bags = bags.with_table(
            continue_table(bags.table, Embeddings.from_store(base).table, base.store)
        )
    elif source is not None and not overwrite:
        base = _result_before_append(store, source, options)
        if base is not None:
            begun = Embeddings.from_store(base)
            request = replace(request, kernel=begun.kernel, features=begun.features)
            if np.array_equal(bags.sizes[: len(begun)], begun.sizes):
                bags = bags[len(begun) :]
                log.info("Embedding the %s bags that were appended.", f"{len(bags):,}")
            else:
                # What is replaced is this job's own result, which is out of date.
                base = None
                overwrite = True
                log.info("Rows have joined stored bags, so all are embedded again.")
    # These let a later run see that it need only embed the bags appended to the source since.
    origin = {"source": None if source is None else source.name, "options": options}
    inputs = inputs_of(bags, like)
    with StoreWriter(store, Embeddings.kind, job, overwrite, base, inputs=inputs) as writer:
        return _write_chunks(writer, bags, request, origin)


def _write_chunks(
    writer: StoreWriter, bags: Distributions, request: _SpaceRequest, origin: dict[str, str | None]
) -> Embeddings:
    """Write the chunks that a store lacks, with ``origin`` among its attributes, and commit it."""
    space, error = _space_of_earlier_attempt(writer) or request.fit(bags)
    warn_of_poor_features(space.features, error)
    values, checkpoint = plan_embedding(bags, space.features)
    attributes, arrays = Embeddings(bags, values, space, error).header()
    writer.write_header(attributes | origin, arrays)
    writer.write_blocks({"values": (values, Embeddings.dimensions)}, _STAGE, checkpoint)
    return Embeddings.from_store(writer.commit())


def _result_before_append(store: PathLike, source: Generation, options: str) -> Generation | None:
    """Find this job's result from before bags were appended to ``source``, if ``store`` has it.

    ``options`` is the fingerprint of the job's arguments.
    """
    try:
        stored = None if source.base is None else open_append_target(store, Embeddings.kind)
    except StorageError:
        raise
    except StoreError:
        return None
    earlier_states = {state.name for state in source.lineage[:-1]}
    if stored is not None and stored.attributes.get("source") == source.name:
        stored = stored.base
    if stored is None or stored.attributes.get("source") not in earlier_states:
        return None
    return stored if stored.attributes["options"] == options else None


def _space_of_earlier_attempt(writer: StoreWriter) -> tuple[Space, float] | None:
    """Read the space and the error that an interrupted run of this job wrote, if there was one.

    Fitting the space again could round differently, and then old and new chunks would not match.
    """
    earlier = writer.earlier_attempt()
    if earlier is None:
        return None
    try:
        space = Space.from_store(earlier)
    except (DamagedError, KeyError, TypeError, ValueError):
        return None
    if space.identity != earlier.attributes["space"]:
        return None
    return space, earlier.attributes["error"]
