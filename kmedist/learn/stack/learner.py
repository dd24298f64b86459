"""``Stack``: fit every member, and average them by how well they predict held-out bags."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd

from kmedist.data.bag_table import scaled
from kmedist.data.collection import Collection
from kmedist.data.covariates import Covariates
from kmedist.data.distributions import Distributions
from kmedist.data.matrices import Embeddings
from kmedist.data.space import Space
from kmedist.embedding.embed import embed_bags
from kmedist.errors import DataError, warn
from kmedist.kernels.features.views import Views
from kmedist.learn.covariate_machine import CovariateMachine
from kmedist.learn.fit import Fit, TrainedSMM
from kmedist.learn.learner import Learner
from kmedist.learn.outcomes.calibration import Objective
from kmedist.learn.outcomes.outcome import HeldOut, Outcome
from kmedist.learn.outcomes.survival import Survival
from kmedist.learn.splits.folds import all_rows, inner_groups
from kmedist.learn.stack.bases import Basis, LandmarkBasis, split_by_basis
from kmedist.learn.stack.machine import (
    COVARIATES,
    SHAPE_VIEW,
    StackMachine,
    heaviest_first,
    member_table,
)
from kmedist.learn.stack.members import (
    MAX_VALIDATION_BAGS,
    MEMBERS,
    Examples,
    Member,
    MemberFit,
    StackInputs,
    StackJob,
)
from kmedist.learn.stack.weighing import cox_shares, member_shares

_MIN_BAGS = 3


@dataclass(frozen=True, eq=False)
class StackFeatures:
    """The bags as a stack reads them, and its members, which have done what needs no labels."""

    inputs: StackInputs
    members: list[Member]
    # A code for each bag. Inner folds keep the bags of one code together.
    groups: np.ndarray


@dataclass(frozen=True, eq=False)
class TrainedStack(TrainedSMM):
    fit: Fit[StackMachine]

    def views(self) -> pd.DataFrame:
        return heaviest_first(self.fit.machine.members)


@dataclass(frozen=True, eq=False)
class Stack(Learner[StackFeatures]):
    """The learner of the automatic SMMs. ``covariates`` names columns of the bags' ``meta``.

    It has every registered member that suits the bags, and any ``further_members``.
    """

    covariates: list[str]
    objective: Objective
    further_members: tuple[type[Member], ...] = ()

    scores_other_bags = True

    def represent(self, bags: Collection) -> StackFeatures:
        groups = _group_codes(bags)
        _require_enough(groups)
        inputs = stack_inputs(bags, self.covariates, self.objective.seed)
        kinds = [kind for kind in (*MEMBERS.values(), *self.further_members) if kind.suits(inputs)]
        left_out = [kind.name for kind in kinds if kind.needs_points]
        if left_out and not isinstance(bags, Distributions):
            warn(
                "members-left-out",
                "The members that read points are left out, since stored views do not hold them: "
                f"{', '.join(left_out)}. Give the bags to have them.",
            )
            kinds = [kind for kind in kinds if not kind.needs_points]
        return StackFeatures(inputs, [kind(inputs) for kind in kinds], _by_content(groups, inputs))

    def can_batch(self, outcome: Outcome) -> bool:
        # All the targets of a fit share the bags' weights, so those must not follow the labels.
        return self.objective.class_weight is None

    def fit_many(
        self, features: StackFeatures, outcome: Outcome, trains: Sequence[np.ndarray]
    ) -> Iterator[TrainedStack]:
        outcome = outcome.with_objective(self.objective)
        for rows in trains:
            _require_enough(features.groups[rows])
        # Training sets share one job only if their own labels shape neither targets nor weights.
        is_shared = self.can_batch(outcome) and not outcome.targets_follow_training
        for shared in [trains] if is_shared else [[rows] for rows in trains]:
            examples = _examples(outcome, features.groups, shared[0])
            job = StackJob.from_examples(examples, shared, self.objective.seed)
            by_member = [member.fit_many(job) for member in features.members]
            for train, *fits in zip(shared, *by_member, strict=True):
                fit = _stacked(features, outcome, job, train, list(chain.from_iterable(fits)))
                yield TrainedStack(fit, features.inputs)


def stack_inputs(bags: Collection, covariate_names: list[str], seed: int) -> StackInputs:
    """Compute the bags' views, and code their covariates."""
    covariates = Covariates.fit(bags, covariate_names, seed) if covariate_names else None
    if covariates is not None:
        bags = covariates.added_to(bags)
    # Members get labels only as the targets of a training set.
    bags = bags.with_table(replace(bags.table, labels=None))
    return StackInputs(bags, *_in_views(bags, seed), covariates, seed)


def _examples(outcome: Outcome, groups: np.ndarray, train: np.ndarray) -> Examples:
    """Gather the targets and weights for a training set, which no other bag's label shapes."""
    weights = outcome.weights
    if outcome.objective.class_weight is not None:
        weights = weights.copy()
        weights[train] = outcome.within(train).training_weights
    weights = scaled(weights, 1 / weights.mean())
    strata = outcome.sampling_strata
    return Examples(outcome.targets(train), weights, groups, strata, outcome.n_joint_machines)


def _stacked(
    features: StackFeatures,
    outcome: Outcome,
    job: StackJob,
    train: np.ndarray,
    fits: list[MemberFit],
) -> Fit[StackMachine]:
    """Weigh the members' fits to one training set by their held-out residuals, and join them."""
    is_sampled = job.is_sampled_from(train)
    rows = job.sample[is_sampled]
    weights = job.sample_weights[is_sampled]
    truth = job.examples.targets[rows]
    residuals = np.array([fit.residuals.T for fit in fits])
    shares = _shares(fits, job, train, outcome)

    held_out = HeldOut(rows, weights, truth - np.einsum("vnk,vk->nk", residuals, shares))
    scaling = outcome.least_squares_scaling(held_out)
    within_train = HeldOut(np.searchsorted(train, rows), weights, scaling.apply(held_out.scores))
    calibration = outcome.within(train).calibrate(within_train)
    intercepts = scaling.apply((shares * [fit.intercepts for fit in fits]).sum(axis=0))
    factors = (shares * scaling.scale)[:, :, None]

    sees = {name: text for member in features.members for name, text in member.describe().items()}
    variance = (weights @ np.square(truth - np.average(truth, axis=0, weights=weights))).sum()
    losses = (weights @ np.square(residuals)).sum(axis=1) / (variance or 1.0)
    members = member_table(sees, losses, shares.mean(axis=1))
    machine = StackMachine(features.inputs.space, *_weighted_bases(fits, factors), members)
    covariates = features.inputs.covariates
    if covariates is None:
        return Fit(machine, intercepts, calibration)

    weighted = zip(fits, factors, strict=True)
    coef = [own * fit.covariate_coef for fit, own in weighted if fit.covariate_coef is not None]
    alone = fits[list(sees).index(COVARIATES)]
    alone_scaling = outcome.least_squares_scaling(HeldOut(rows, weights, truth - alone.residuals.T))
    on_covariates = CovariateMachine(
        covariates,
        np.sum(coef, axis=0),
        alone_scaling.scale[:, None] * alone.covariate_coef,
        alone_scaling.apply(alone.intercepts),
    )
    return Fit(machine, intercepts, calibration, on_covariates)


def _shares(
    fits: list[MemberFit], job: StackJob, train: np.ndarray, outcome: Outcome
) -> np.ndarray:
    """Weigh the members by least squares, or by Cox's likelihood, as (members, targets)."""
    if not isinstance(outcome, Survival):
        return member_shares(fits, job, train)
    is_sampled = job.is_sampled_from(train)
    rows = job.sample[is_sampled]
    scores = job.examples.targets[rows] - np.hstack([fit.residuals.T for fit in fits])
    # A group's bags are one subject's evidence.
    weights = job.sample_weights[is_sampled]
    weights = weights * len(np.unique(job.examples.groups[rows])) / weights.sum()
    known = replace(outcome.take(rows), weights=weights)
    return cox_shares(known.as_risks(scores), known.risk_sets)[:, None]


def _weighted_bases(fits: list[MemberFit], factors: np.ndarray) -> tuple[list[Basis], np.ndarray]:
    """Join the bases that carry any weight, with their coefficients times the members' factors."""
    bases = []
    coefs = []
    for fit, own_factors in zip(fits, factors, strict=True):
        for basis, coef in split_by_basis(fit.bases, own_factors * fit.coef):
            if coef.any() or (isinstance(basis, LandmarkBasis) and basis.view == SHAPE_VIEW):
                bases.append(basis)
                coefs.append(coef)
    return bases, np.hstack(coefs)


def _group_codes(bags: Collection) -> np.ndarray:
    groups = inner_groups(bags)
    return all_rows(len(bags)) if groups is None else pd.factorize(groups)[0]


def _by_content(groups: np.ndarray, inputs: StackInputs) -> np.ndarray:
    """Number a few groups by their views, so that inner folds do not follow the bags' order."""
    if len(groups) > MAX_VALIDATION_BAGS or not isinstance(inputs.embedded, Embeddings):
        return groups
    shapes = inputs.views([SHAPE_VIEW], all_rows(len(groups)))
    totals = np.bincount(groups, shapes.sum(axis=1, dtype=np.float64))
    return np.argsort(np.argsort(totals, kind="stable"))[groups]


def _require_enough(groups: np.ndarray) -> None:
    if len(groups) < _MIN_BAGS:
        raise DataError(
            f"Weighing the views takes at least {_MIN_BAGS} bags, to hold some out "
            f"(n_samples={len(groups)}). Give more bags."
        )
    if not np.ptp(groups):
        raise DataError(
            "All the training bags are in one group, so none can be held out to weigh the views. "
            "Give finer groups, or none."
        )


def _in_views(bags: Collection, seed: int) -> tuple[Collection, Space]:
    """Compute the bags' views, or keep the bags if those do not fit in memory; and their space."""
    if isinstance(bags, Distributions):
        embeddings = embed_bags(bags, features="views", seed=seed)
        return embeddings if embeddings.is_cheap_to_read else bags, embeddings.space
    if isinstance(bags, Embeddings) and isinstance(bags.features, Views):
        return bags, bags.space
    raise DataError(
        f"The automatic SMM learns from views, and this is {bags}. Give it the bags, or embed them "
        "with features='views' (--features views)."
    )
