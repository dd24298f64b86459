# The public names. `__init__.py` reads this list, and imports each on first use.
from . import plot as plot
from .anndata_export import to_anndata as to_anndata
from .comparison.differences import compare as compare
from .comparison.two_sample import two_sample_test as two_sample_test
from .compute.connecting import connect as connect
from .conditional.estimator import ConditionalEmbedding as ConditionalEmbedding
from .data import Bags as Bags
from .data import Embeddings as Embeddings
from .data import Gaussians as Gaussians
from .data import Gram as Gram
from .data.coreset import Coreset as Coreset
from .embedding.bag_map import bag_map as bag_map
from .embedding.embed import embed as embed
from .embedding.pairwise import gram as gram
from .embedding.pairwise import mmd as mmd
from .errors import KmedistError as KmedistError
from .errors import KmedistWarning as KmedistWarning
from .kernels import RBF as RBF
from .kernels import Kernel as Kernel
from .kernels import Laplacian as Laplacian
from .kernels import LaplacianL1 as LaplacianL1
from .kernels import Linear as Linear
from .kernels import Matern as Matern
from .kernels import Polynomial as Polynomial
from .kernels.features import Nystrom as Nystrom
from .kernels.features import RandomFeatures as RandomFeatures
from .learn.auto_smm import AutoSMMClassifier as AutoSMMClassifier
from .learn.auto_smm import AutoSMMRegressor as AutoSMMRegressor
from .learn.domain_context import DomainContext as DomainContext
from .learn.evaluation.evaluate import evaluate as evaluate
from .learn.kernel_smm import OneClassSMM as OneClassSMM
from .learn.kernel_smm import SMMClassifier as SMMClassifier
from .learn.kernel_smm import SMMRanker as SMMRanker
from .learn.kernel_smm import SMMRegressor as SMMRegressor
from .learn.mean_embedding import MeanEmbedding as MeanEmbedding
from .learn.search.estimator import SMMSearchCV as SMMSearchCV
from .loading import load as load
from .read.readers import read_bags as read_bags
from .read.readers import read_gaussians as read_gaussians
from .read.readers import read_table as read_table
from .squashing.merge_coresets import merge_coresets as merge_coresets
from .squashing.squash_bags import squash_bags as squash_bags
from .squashing.squash_rows import squash_rows as squash_rows
from .squashing.squash_supervised import squash_supervised as squash_supervised

__all__: list[str]
__version__: str
