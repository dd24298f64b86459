"""scikit-learn's support vector machines, made to leave the warning filters alone in threads.

This module is slow to import, so it is imported where it is used.
"""

import threading
from typing import Self

import numpy as np
from sklearn import svm

# scikit-learn's checks of input save the filters and put them back.
# Two at once can put back each other's.
_CHECKING = threading.Lock()


class _ThreadSafe:
    """Checks its input in one thread at a time, while libsvm itself runs in many."""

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
        """Stopping early gets no warning here, since the duality gap tells of any shortfall."""


class SVC(_ThreadSafe, svm.SVC):
    pass


class SVR(_ThreadSafe, svm.SVR):
    pass


class OneClassSVM(_ThreadSafe, svm.OneClassSVM):
    pass
