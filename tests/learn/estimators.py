"""The estimators and kernels that the registries hold, so that no test's list can leave one out."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import kmedist as km
from kmedist.learn.auto_smm import AutoSMM
from kmedist.learn.model import Model
from kmedist.learn.outcomes.outcome import OUTCOMES
from kmedist.learn.tasks import estimator_for
from tests.kernels.built_in import BUILT_IN

_PUBLIC = {name: getattr(km, name) for name in km.__all__}
ESTIMATORS = {
    name: kind
    for name, kind in _PUBLIC.items()
    if isinstance(kind, type) and issubclass(kind, Model)
}
MACHINE_KINDS = [kind for kind in map(estimator_for, OUTCOMES.values()) if kind is not None]
AUTOMATIC_KINDS = [kind for kind in ESTIMATORS.values() if issubclass(kind, AutoSMM)]


@dataclass(frozen=True)
class UsersKernel(km.Kernel, name="users_kernel_for_models"):
    width: float = 1.0

    def __call__(self, x, z):
        return 1 / (1 + cdist(x, z, "sqeuclidean") / self.width**2)


KERNELS = {kernel.name: kernel for kernel in BUILT_IN} | {"user": UsersKernel()}


def labels_for(model, y):
    """Turn numbers into times to an event for a survival model, and leave them for any other."""
    if not isinstance(model, km.AutoSMMSurvival):
        return y
    times = y + 1.0
    if isinstance(y, pd.Series):
        return pd.DataFrame({"event": True, "time": times})
    return np.rec.fromarrays([np.ones(len(y), bool), times], names="event,time")
