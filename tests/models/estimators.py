"""The estimators and kernels that the registries hold, so that no test's list can leave one out."""

from dataclasses import dataclass

from scipy.spatial.distance import cdist

import kmedist as km
from kmedist.models.auto import AutoSMM
from kmedist.models.parameters import _MODULES
from kmedist.tasks import TASKS
from tests.kernels.built_in import BUILT_IN

ESTIMATORS = {name: getattr(km, name) for name in _MODULES}
MACHINE_KINDS = [ESTIMATORS[task.estimator_name] for task in TASKS.values()]
AUTOMATIC_KINDS = [kind for kind in ESTIMATORS.values() if issubclass(kind, AutoSMM)]


@dataclass(frozen=True)
class UsersKernel(km.Kernel, name="users_kernel_for_models"):
    width: float = 1.0

    def __call__(self, x, z):
        return 1 / (1 + cdist(x, z, "sqeuclidean") / self.width**2)


KERNELS = {kernel.name: kernel for kernel in BUILT_IN} | {"user": UsersKernel()}
