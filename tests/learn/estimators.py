"""The estimators and kernels that the registries hold, so that no test's list can leave one out."""

from dataclasses import dataclass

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
MACHINE_KINDS = [estimator_for(outcome_type) for outcome_type in OUTCOMES.values()]
AUTOMATIC_KINDS = [kind for kind in ESTIMATORS.values() if issubclass(kind, AutoSMM)]


@dataclass(frozen=True)
class UsersKernel(km.Kernel, name="users_kernel_for_models"):
    width: float = 1.0

    def __call__(self, x, z):
        return 1 / (1 + cdist(x, z, "sqeuclidean") / self.width**2)


KERNELS = {kernel.name: kernel for kernel in BUILT_IN} | {"user": UsersKernel()}
