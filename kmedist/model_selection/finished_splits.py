"""What a cross-validation has found so far, which a job that keeps checkpoints does not lose."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kmedist.store.checkpoints import Checkpoint, are_kept
from kmedist.tasks.outputs import Outputs

log = logging.getLogger("kmedist")


class FinishedSplits:
    """The outputs of each split's model, and of its covariates alone; and any table of its views.

    Each is a dict by the split's number. Without a ``name``, nothing is kept for a later attempt.
    """

    def __init__(self, name: str | None, trains: Sequence[np.ndarray]) -> None:
        self.outputs: dict[int, Outputs] = {}
        self.without_points: dict[int, Outputs] = {}
        self.views: dict[int, pd.DataFrame] = {}
        self._checkpoint = Checkpoint("splits", name, trains) if name and are_kept() else None
        self._has_written = False
        saved = self._checkpoint.read() if self._checkpoint else None
        if saved is not None:
            self._restore(*saved)
            log.info("Resumed %s: %d of %d folds were there.", name, len(self.outputs), len(trains))

    def note(self, is_last: bool) -> None:
        """Write a checkpoint if one is due, or if this is the last word on an earlier one."""
        checkpoint = self._checkpoint
        if checkpoint is None or not (checkpoint.is_due or (is_last and self._has_written)):
            return
        arrays = {}
        for kind in ("outputs", "without_points"):
            for split, outputs in getattr(self, kind).items():
                for name, values in outputs.items():
                    # Text is stored without pickling.
                    storable = values.astype(str) if values.dtype == object else values
                    arrays[f"{kind} {split} {name}"] = storable
        for split, views in self.views.items():
            for name, column in views.items():
                arrays[f"views {split} {name}"] = np.array(column.tolist())
        checkpoint.note(list(arrays), *arrays.values(), now=True)
        self._has_written = True

    def _restore(self, titles: np.ndarray, *arrays: np.ndarray) -> None:
        for title, values in zip(titles.tolist(), arrays, strict=True):
            kind, split, name = title.split()
            getattr(self, kind).setdefault(int(split), {})[name] = values
        self.views = {split: pd.DataFrame(columns) for split, columns in self.views.items()}
        self._has_written = True
