"""Learning from distributions: kernel mean embeddings and support measure machines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from kmedist import plot as plot
    from kmedist.anndata_export import to_anndata
    from kmedist.cluster.connecting import connect
    from kmedist.comparison import compare
    from kmedist.data import Bags, Embeddings, Gaussians, Gram
    from kmedist.data.coreset import Coreset
    from kmedist.embedding.bag_map import bag_map
    from kmedist.embedding.embed import embed
    from kmedist.embedding.gram import gram
    from kmedist.embedding.mmd import mmd
    from kmedist.embedding.two_sample import two_sample_test
    from kmedist.errors import KmedistError, KmedistWarning
    from kmedist.evaluation import evaluate
    from kmedist.features import Nystrom, RandomFeatures
    from kmedist.kernels import RBF, Kernel, Laplacian, LaplacianL1, Linear, Matern, Polynomial
    from kmedist.loading import load
    from kmedist.models.auto import AutoSMMClassifier, AutoSMMRegressor
    from kmedist.models.classifier import SMMClassifier
    from kmedist.models.conditional.estimator import ConditionalEmbedding
    from kmedist.models.context import DomainContext
    from kmedist.models.mean_embedding import MeanEmbedding
    from kmedist.models.one_class import OneClassSMM
    from kmedist.models.ranker import SMMRanker
    from kmedist.models.regressor import SMMRegressor
    from kmedist.models.search import SMMSearchCV
    from kmedist.readers.bags import read_bags
    from kmedist.readers.gaussians import read_gaussians
    from kmedist.readers.plain import read_table
    from kmedist.squashing.bags import squash_bags
    from kmedist.squashing.coresets import merge_coresets, squash_rows
    from kmedist.squashing.supervised import squash_supervised

# Names are imported on first use, so that `kmedist --help` and the workers start quickly.
_HOMES = {
    "cluster.connecting": ["connect"],
    "anndata_export": ["to_anndata"],
    "comparison": ["compare"],
    "embedding.bag_map": ["bag_map"],
    "data": ["Bags", "Embeddings", "Gaussians", "Gram"],
    "embedding.gram": ["gram"],
    "embedding.mmd": ["mmd"],
    "embedding.two_sample": ["two_sample_test"],
    "embedding.embed": ["embed"],
    "errors": ["KmedistError", "KmedistWarning"],
    "kernels": ["RBF", "Kernel", "Laplacian", "LaplacianL1", "Linear", "Matern", "Polynomial"],
    "features": ["Nystrom", "RandomFeatures"],
    "loading": ["load"],
    "models.auto": ["AutoSMMClassifier", "AutoSMMRegressor"],
    "models.classifier": ["SMMClassifier"],
    "evaluation": ["evaluate"],
    "models.one_class": ["OneClassSMM"],
    "models.ranker": ["SMMRanker"],
    "models.regressor": ["SMMRegressor"],
    "models.search": ["SMMSearchCV"],
    "models.mean_embedding": ["MeanEmbedding"],
    "models.context": ["DomainContext"],
    "models.conditional.estimator": ["ConditionalEmbedding"],
    "data.coreset": ["Coreset"],
    "squashing.bags": ["squash_bags"],
    "squashing.coresets": ["merge_coresets", "squash_rows"],
    "squashing.supervised": ["squash_supervised"],
    "readers.bags": ["read_bags"],
    "readers.gaussians": ["read_gaussians"],
    "readers.plain": ["read_table"],
}

__all__ = [
    "RBF",
    "AutoSMMClassifier",
    "AutoSMMRegressor",
    "Bags",
    "ConditionalEmbedding",
    "Coreset",
    "DomainContext",
    "Embeddings",
    "Gaussians",
    "Gram",
    "Kernel",
    "KmedistError",
    "KmedistWarning",
    "Laplacian",
    "LaplacianL1",
    "Linear",
    "Matern",
    "MeanEmbedding",
    "Nystrom",
    "OneClassSMM",
    "Polynomial",
    "RandomFeatures",
    "SMMClassifier",
    "SMMRanker",
    "SMMRegressor",
    "SMMSearchCV",
    "bag_map",
    "compare",
    "connect",
    "embed",
    "evaluate",
    "gram",
    "load",
    "merge_coresets",
    "mmd",
    "read_bags",
    "read_gaussians",
    "read_table",
    "squash_bags",
    "squash_rows",
    "squash_supervised",
    "to_anndata",
    "two_sample_test",
]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("kmedist.plot")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"kmedist.{home}"), name)
    raise AttributeError(f"module 'kmedist' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "plot"]
