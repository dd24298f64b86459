"""Names for the unions that many signatures share. Importing this loads no library."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import dask.array as da
    import numpy as np
    import pandas as pd
    from numpy.typing import ArrayLike

    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.data.table import Table
    from kmedist.kernels import Kernel
    from kmedist.kernels.features import FeatureMap

# A local path or an fsspec URL.
PathLike: TypeAlias = str | os.PathLike[str]
# In memory, or lazy.
Array: TypeAlias = "np.ndarray | da.Array"
# Any of scikit-learn's spellings of a seed.
Seed: TypeAlias = "int | np.random.Generator | np.random.RandomState | None"
# A kernel or a feature map; or its name; or "auto".
KernelLike: TypeAlias = "str | Kernel"
FeaturesLike: TypeAlias = "str | FeatureMap"
# Whatever is taken as examples: a collection, a 2-D array for each bag, or a table of single rows.
DataLike: TypeAlias = (
    "Collection | Table | Coreset | Sequence[ArrayLike] | ArrayLike | da.Array | pd.DataFrame"
)
