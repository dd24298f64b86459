"""scikit-learn's support vector machines, made safe to fit in several threads at once.

This overrides two private methods of scikit-learn, ``_dense_fit`` and ``_warn_from_fit_status``.
``tests/test_global_state.py`` shows whether an upgrade has broken that. The module is slow to
import, so it is imported where it is used.
"""

import threading
from typing import Self

import numpy as np
from sklearn import svm

# scikit-learn's checks of input save the process's warning filters and then restore them. Two
# threads that do so at once can restore each other's.
_CHECKING = threading.Lock()


class _ThreadSafe:
    """A mixin that holds a lock while input is checked, and frees it while libsvm runs."""

    def fit(
        self, gram: np.ndarray, y: np.ndarray | None = None, sample_weight: np.ndarray | None = None
    ) -> Self:
        # libsvm has no use for a seed here, but one would be drawn from the user's own generator.
        self.random_state = 0
        with _CHECKING:
            super().fit(gram, y, sample_weight)  # type: ignore[misc]
        return self

    def _dense_fit(self, *args: object, **kwargs: object) -> None:
        _CHECKING.release()
        try:
            super()._dense_fit(*args, **kwargs)  # type: ignore[misc]
        finally:
            _CHECKING.acquire()

    def _warn_from_fit_status(self) -> None:
        """Do not warn of stopping early, since the duality gap reports any shortfall."""


class SVC(_ThreadSafe, svm.SVC):
    pass


class SVR(_ThreadSafe, svm.SVR):
    pass


class OneClassSVM(_ThreadSafe, svm.OneClassSVM):
    pass
