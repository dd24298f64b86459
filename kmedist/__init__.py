"""Learning from distributions: kernel mean embeddings and support measure machines on Dask and Zarr."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kmedist.cluster.connecting import connect
    from kmedist.data import Bags, Embeddings
    from kmedist.embedding.embed import embed
    from kmedist.errors import KmedistError, KmedistWarning
    from kmedist.kernels import RBF, Kernel, Linear, Nystrom, RandomFeatures
    from kmedist.loading import load
    from kmedist.models.classifier import SMMClassifier
    from kmedist.models.evaluation import evaluate
    from kmedist.readers.bags import read_bags

# Names are imported on first use, so that `kmedist --help` and the workers start quickly.
_HOMES = {
    "cluster.connecting": ["connect"],
    "data": ["Bags", "Embeddings"],
    "embedding.embed": ["embed"],
    "errors": ["KmedistError", "KmedistWarning"],
    "kernels": ["RBF", "Kernel", "Linear", "Nystrom", "RandomFeatures"],
    "loading": ["load"],
    "models.classifier": ["SMMClassifier"],
    "models.evaluation": ["evaluate"],
    "readers.bags": ["read_bags"],
}

__all__ = [
    "RBF",
    "Bags",
    "Embeddings",
    "Kernel",
    "KmedistError",
    "KmedistWarning",
    "Linear",
    "Nystrom",
    "RandomFeatures",
    "SMMClassifier",
    "connect",
    "embed",
    "evaluate",
    "load",
    "read_bags",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"kmedist.{home}"), name)
    raise AttributeError(f"module 'kmedist' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
