"""The part of a model's score that comes from what is known of whole bags, such as age and sex."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.data.bag_table import Header
from kmedist.data.collection import Collection
from kmedist.data.covariates import Covariates
from kmedist.errors import withholding_warnings
from kmedist.store.generation import Generation


@dataclass(frozen=True, eq=False)
class CovariateMachine:
    """Linear functions of the features of some ``covariates``.

    ``coef`` is (machines, features), and is added to the points' scores. The ``alone`` machines
    were fitted without the points, and are the baseline that shows what the points add.
    """

    covariates: Covariates
    coef: np.ndarray
    alone_coef: np.ndarray
    alone_intercepts: np.ndarray

    @classmethod
    def from_store(cls, stored: Generation) -> Self | None:
        covariates = Covariates.from_store(stored)
        if covariates is None or "covariate_coef" not in stored.arrays:
            return None
        names = ("covariate_coef", "alone_coef", "alone_intercept")
        return cls(covariates, *(stored.arrays[name].read() for name in names))

    def header(self) -> Header:
        attributes, arrays = self.covariates.header()
        return attributes, arrays | {
            "covariate_coef": (self.coef, None),
            "alone_coef": (self.alone_coef, ("machine", "covariate_feature")),
            "alone_intercept": (self.alone_intercepts, ("machine",)),
        }

    def scores(self, bags: Collection) -> np.ndarray:
        return self.covariates.scores(bags, self.coef)

    def scores_alone(self, bags: Collection) -> np.ndarray:
        return self.alone_intercepts + self.covariates.scores(bags, self.alone_coef)

    def are_far(self, bags: Collection) -> np.ndarray:
        """Mark the bags that have a covariate far outside the training bags' range."""
        # Scoring gives the same warnings.
        with withholding_warnings():
            values = self.covariates.values(bags)
        coded = zip(self.covariates.members, values.T, strict=True)
        return np.any([covariate.are_far(column) for covariate, column in coded], axis=0)
