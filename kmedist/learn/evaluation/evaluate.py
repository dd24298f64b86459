"""``evaluate``: open → label → represent → learn → judge, for a model and its baselines."""

from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from kmedist import context
from kmedist.data.collection import Collection
from kmedist.data.copies import copy_codes
from kmedist.data.covariates import Covariates
from kmedist.data.distributions import Distributions
from kmedist.data.sampling import limit_sizes
from kmedist.data.table import Table
from kmedist.errors import (
    OptionError,
    check_integer,
    check_seed,
    emit,
    recording_warnings,
    withholding_warnings,
)
from kmedist.learn.auto_smm import AutoSMM
from kmedist.learn.bag_sizes import find_size_limit
from kmedist.learn.evaluation.baselines import (
    COVARIATES_ALONE,
    Baseline,
    BaselinesLike,
    built_in_baseline,
    named_baselines,
)
from kmedist.learn.evaluation.cohorts import (
    unnamed_replicates,
    with_groups_like,
    with_labels_like,
    without_training_bags,
)
from kmedist.learn.evaluation.result import Evaluation, EvaluationDetails, HeldOutOutputs
from kmedist.learn.evaluation.scikit_learn import (
    Given,
    ScikitLearn,
    TrainedEstimator,
    domain_context,
    needs_table,
    outputs_of,
)
from kmedist.learn.labels import (
    Label,
    drop_zero_weights,
    open_labelled,
    weights_of,
    with_groups,
    with_labels,
)
from kmedist.learn.learner import Learner, Trained, cross_predict
from kmedist.learn.outcomes.calibration import Outputs
from kmedist.learn.outcomes.outcome import Outcome
from kmedist.learn.outcomes.survival import Survival
from kmedist.learn.past_only import PastOnly
from kmedist.learn.permutation.pvalue import PermutationTest, Refitting
from kmedist.learn.smm import Predictor, SupportMeasureMachine
from kmedist.learn.splits.dependence import Dependence
from kmedist.learn.splits.design import StudyDesign, joined_groups, sample_jackknife
from kmedist.learn.splits.folds import CVLike, is_splitter
from kmedist.learn.splits.repeats import PREFIT, Labelled, Repeat, refuse_repeats
from kmedist.learn.stack.machine import mean_members
from kmedist.learn.tasks import final_model, is_search, outcome_type_of
from kmedist.read.formats.frames import as_frame, is_frame
from kmedist.read.open import as_collection
from kmedist.typing import DataLike, Seed


def evaluate(
    estimator: BaseEstimator,
    data: DataLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    folds: "CVLike | str | None" = None,
    gap: "str | float | timedelta | None" = None,
    repeats: int = 1,
    baselines: "BaselinesLike | None" = None,
    n_permutations: int = 0,
    positive: Label | None = None,
    random_state: Seed = 0,
) -> Evaluation:
    """Cross-validate by bag, beside baselines.

    An SMM's embeddings or Gram matrix are computed once, which uses no labels. All else, a search
    included, happens within each fold. Groups stay in one fold, as do copies of a bag, and bag
    weights count in the metrics.

    Parameters
    ----------
    estimator : any SMM, an SMMSearchCV, or a scikit-learn classifier or regressor
    data : Bags, Gaussians, Embeddings, Gram, list of (n_i, d) arrays, or (m, d) table
    y : array of m labels, default ``data.labels``
        For a ``OneClassSMM`` they say which bags are anomalies, and only judge it.
    groups : array of shape (m,), default ``data.groups``
        For a pipeline with a ``DomainContext``, the default is its column of groups.
    folds : int, splitter, name of a column, "forward" or "prefit", optional
        By default 5, or "forward" for bags at several cut-offs: each is then tested by a model of
        the earlier ones alone. Batches that differ in their labels are by default left out in turn.
        A number is lowered, with a warning, if there are too few bags or groups. Windows of time
        are held out in that many runs. Each value of a column of ``data.meta`` is left out in turn.
        "prefit" judges a fitted estimator as it is, on the bags that it was not fitted on.
    gap : str, number or timedelta, optional
        How long a label takes to be known, such as "60D". A forward fold trains only on cut-offs
        that lie at least so long before its own.
    repeats : int
        How many times to draw a number of folds.
    baselines : sequence of names, or {name: estimator}, optional
        Survival has "cox_on_summaries" and, with covariates, "cox_on_covariates". The other
        names are "svm_on_means", "augmented_svm", "forest_on_summaries" and, for events,
        "boosted_trees_on_aggregates". By default events get the last, an automatic SMM otherwise
        the forest, and any other estimator the first, given the points. An estimator
        of tables gets the forest's summaries. A trivial baseline is added, and "covariates_alone"
        if the model has covariates. With "prefit", only fitted estimators can be given.
    n_permutations : int
        For ``pvalue``. Each gives whole groups one another's labels, and repeats every fit of the
        first repeat. Only bags with like covariates exchange labels, and windows keep their labels'
        persistence in time.
    positive : class, optional
        With two classes, the one that high scores point to: by default the one that sorts last,
        or, for anomalies, the rarer.
    random_state : int
        Seeds the folds and the permutations.

    Examples
    --------
    >>> import numpy as np
    >>> from kmedist import SMMClassifier
    >>> rng = np.random.default_rng(0)
    >>> y = np.arange(40) % 2
    >>> X = [rng.normal(scale=1 + label, size=(100, 2)) for label in y]
    >>> evaluate(SMMClassifier(), X, y).metrics["roc_auc"]
    1.0
    """
    n_repeats = check_integer("repeats", repeats)
    n_permutations = check_integer("n_permutations", n_permutations, 0)
    seed = check_seed(random_state)
    is_prefit = isinstance(folds, str) and folds == PREFIT
    with recording_warnings() as warnings:
        study = Study.open(estimator, data, y, groups, positive, is_prefit, seed)
        if is_prefit:
            refuse_repeats(n_repeats)
            if gap is not None:
                raise OptionError(
                    "A fitted model has no folds for a gap to lie between. Leave it out."
                )
            outputs, details, pvalue = study.judge_fitted(baselines, n_permutations)
        else:
            outputs, details, pvalue = study.cross_validate(
                folds, gap, n_repeats, baselines, n_permutations
            )

    # The call is spelled out for the report.
    arguments = [repr(estimator), "data"]
    if y is not None:
        arguments.append("y")
    if groups is not None:
        arguments.append("groups=groups")
    if folds is not None:
        is_spelled = isinstance(folds, int | str) or is_splitter(folds)
        arguments.append(f"folds={folds!r}" if is_spelled else "folds=folds")
    options = {
        "gap": gap,
        "repeats": repeats,
        "baselines": baselines,
        "n_permutations": n_permutations or None,
        "positive": positive,
    }
    arguments += [f"{name}={value!r}" for name, value in options.items() if value is not None]
    arguments.append(f"random_state={random_state!r}")
    call = " ".join(f"kmedist.evaluate({', '.join(arguments)})".split())
    details = replace(details, n_permutations=n_permutations, call=call, warnings=warnings)
    return Evaluation.from_outputs(outputs, details, pvalue)


@dataclass(frozen=True, eq=False)
class Study:
    """An estimator, and the labelled bags that it is judged on.

    ``copies`` gives equal bags equal codes, if there are any. ``n_seen`` counts the bags that were
    left out because a fitted estimator had trained on them.
    """

    estimator: BaseEstimator
    given: Given
    bags: Collection
    outcome: Outcome
    copies: np.ndarray | None
    n_seen: int
    seed: int

    @classmethod
    def open(
        cls,
        estimator: BaseEstimator,
        X: DataLike,
        y: ArrayLike | None,
        groups: ArrayLike | None,
        positive: Label | None,
        is_prefit: bool,
        seed: int,
    ) -> Self:
        """Open the data and check its labels. No later step does either again."""
        outcome_type = outcome_type_of(estimator)
        labels = outcome_type.as_labels(y)
        covariates = _covariate_names(estimator)
        X = as_frame(X) if is_frame(X) else X
        examples = X
        step = domain_context(estimator)
        if step is not None and not isinstance(X, Table):
            examples, domains = step.separate_groups(X)
            groups = domains if groups is None else groups
        n_seen = 0
        if is_prefit:
            _require_fitted(estimator)
            cohort = with_groups_like(as_collection(examples, estimator), estimator)
            if y is None:
                cohort = with_labels_like(cohort, estimator)
            cohort = with_labels(cohort, labels, None, groups, covariates)
            all_bags = without_training_bags(cohort, estimator)
            n_seen = int(np.count_nonzero(weights_of(cohort) != weights_of(all_bags)))
            bags = drop_zero_weights(all_bags)
            outcome = outcome_type.from_cohort(bags, _fitted_names(estimator), positive)
            bags = outcome.relabel(bags)
        else:
            all_bags = open_labelled(examples, labels, None, groups, covariates=covariates)
            bags = drop_zero_weights(all_bags)
            outcome = outcome_type.from_bags(bags, positive)

        # Thinning would hide copies, and a dry run must not read all the points.
        copies = None if context.current().dry_run_folder else copy_codes(bags)
        # This holds for every learner, and for a model that learned nothing from these labels:
        # if its scores follow the bags' sizes, they would be judged to follow the labels.
        bags = limit_sizes(bags, find_size_limit(bags, outcome, covariates, seed))
        given = Given(X, weights_of(all_bags) > 0)
        return cls(estimator, given, bags, outcome, copies, n_seen, seed)

    def cross_validate(
        self,
        folds: "CVLike | str | None",
        gap: object,
        n_repeats: int,
        baselines: "BaselinesLike | None",
        n_permutations: int,
    ) -> tuple[HeldOutOutputs, EvaluationDetails, float | None]:
        """Predict each bag by the model and every baseline, on the same splits."""
        estimator = self.estimator
        outcome = self.outcome
        labelled = Labelled(self.bags, outcome)
        named = named_baselines(baselines, self.bags, estimator)
        design = StudyDesign.from_folds(
            folds, gap, n_repeats, labelled, self.given.has_weight, self.copies, self.seed
        )
        repeats = design.rebalanced_repeats(labelled, self.seed)
        bags = with_groups(self.bags, design.inner_groups())

        def in_time(learner: Learner[Any]) -> Learner[Any]:
            is_wrapped = (
                design.is_forward and isinstance(bags, Distributions) and learner.scores_other_bags
            )
            return PastOnly(learner) if is_wrapped else learner

        learner = in_time(self._learner_of(estimator))
        features = learner.represent(bags)
        found = cross_predict(learner, features, outcome, repeats, "Cross-validating", "the model")
        others = {COVARIATES_ALONE: found.without_points} if found.without_points else {}
        for name, baseline in named.items():
            other = in_time(self._baseline_learner(baseline))
            theirs = cross_predict(other, other.represent(bags), outcome, repeats, "Baseline", name)
            others[name] = theirs.outputs
        others[outcome.trivial_name] = [
            outcome.take(repeat.tested).trivial_outputs() for repeat in repeats
        ]

        pvalue = None
        if n_permutations:
            # Rebalancing follows the true labels, so the test takes the splits without it.
            test = PermutationTest(
                Labelled(with_groups(self.bags, design.groups), outcome),
                design.repeats[0],
                _covariate_names(estimator),
                Refitting(learner, features) if outcome.is_supervised else None,
            )
            pvalue = test.pvalue(found.outputs[0], n_permutations, self.seed)
        details = EvaluationDetails(
            self.bags,
            outcome,
            repeats,
            _model_of(estimator, found.last),
            design.jackknife(labelled),
            is_tuned=is_search(estimator),
            views=mean_members(found.views),
            notes=design.notes(repeats, labelled),
            fold_column=design.column,
            is_forward=design.is_forward,
        )
        return HeldOutOutputs(repeats, found.outputs, others), details, pvalue

    def _learner_of(self, estimator: BaseEstimator) -> Learner[Any]:
        if isinstance(estimator, Predictor):
            return estimator.learner()
        return ScikitLearn(estimator, self.given)

    def _baseline_learner(self, baseline: Baseline) -> Learner[Any]:
        if isinstance(baseline, str):
            return built_in_baseline(baseline, self.estimator, self._covariates, self.seed)
        if isinstance(baseline, Predictor):
            return baseline.learner()
        return ScikitLearn(baseline, self.given, summarises=True, covariates=self._covariates)

    @cached_property
    def _covariates(self) -> Covariates | None:
        """The model's covariates, which baselines on tables get too."""
        names = _covariate_names(self.estimator)
        return Covariates.fit(self.bags, names, self.seed) if names else None

    def judge_fitted(
        self, baselines: "BaselinesLike | None", n_permutations: int
    ) -> tuple[HeldOutOutputs, EvaluationDetails, float | None]:
        """Predict the bags by an estimator, and by baselines, that were fitted beforehand."""
        estimator = self.estimator
        bags = self.bags
        outcome = self.outcome
        replicates = unnamed_replicates(bags, estimator, n_permutations > 0)
        named = named_baselines(baselines or [], bags, estimator)
        others = {name: self._fitted_baseline(name, each) for name, each in named.items()}
        with withholding_warnings() as withheld:
            outputs = outputs_of(estimator, self._inputs_for(estimator))
        # Too few bags for intervals are no fault here: their coverage is then not reported.
        for warning in withheld:
            if warning.code != "few-bags":
                emit(warning)
        if _covariate_names(estimator) and outcome.is_supervised:
            with withholding_warnings():
                others[COVARIATES_ALONE] = estimator.fit_.outputs_without_points(bags)
        # With one label, the trivial baseline could not be wrong.
        if (outcome.labels != outcome.labels[0]).any():
            others[outcome.trivial_name] = outcome.trivial_outputs()

        repeat = Repeat.from_folds(np.zeros(len(bags), np.int64))
        groups = joined_groups(bags.groups, self.copies)
        pvalue = None
        if n_permutations:
            labelled = Labelled(with_groups(bags, groups), outcome)
            test = PermutationTest(labelled, repeat, _covariate_names(estimator), None)
            pvalue = test.pvalue(outputs, n_permutations, self.seed)
        jackknife = sample_jackknife(groups, Dependence.from_bags(bags), is_cross_validated=False)
        note = f"{self.n_seen:,} bags were left out: they or their subjects were in training."
        details = EvaluationDetails(
            bags,
            outcome,
            [repeat],
            estimator,
            replace(jackknife, replicates=replicates),
            is_prefit=True,
            views=estimator.views_ if isinstance(estimator, AutoSMM) else None,
            notes=[note] if self.n_seen else [],
        )
        by_repeat = {name: [theirs] for name, theirs in others.items()}
        return HeldOutOutputs([repeat], [outputs], by_repeat), details, pvalue

    def _fitted_baseline(self, name: str, baseline: Baseline) -> Outputs:
        if isinstance(baseline, str):
            raise OptionError(
                f"The baseline {name} would need the training bags. With folds='prefit', give "
                "fitted estimators, as {name: estimator}."
            )
        _require_fitted(baseline)
        if (
            is_classifier(baseline)
            and np.asarray(baseline.classes_).tolist() != self.outcome.classes
        ):
            raise OptionError(
                f"The baseline {name!r} has other classes than the model. Fit it again."
            )
        inputs = self._inputs_for(baseline)
        if isinstance(inputs, Collection) and needs_table(baseline):
            raise OptionError(
                f"The baseline {name!r} was fitted to a table, and cannot read bags. Fit it "
                "in a pipeline that begins with a MeanEmbedding or a FunctionTransformer."
            )
        with withholding_warnings():
            outputs = outputs_of(baseline, inputs)
        outputs.pop("novelty", None)
        names = np.asarray(_fitted_names(baseline))
        if isinstance(self.outcome, Survival) and not np.array_equal(names, self.outcome.names):
            # Its chances of survival are at other times than the model's.
            del outputs["probabilities"]
        return outputs

    def _inputs_for(self, estimator: BaseEstimator) -> DataLike:
        if isinstance(estimator, Predictor):
            return self.bags
        return self.given.inputs_for(estimator, self.bags)


def _covariate_names(estimator: BaseEstimator) -> list[str]:
    return estimator.covariate_names if isinstance(estimator, Predictor) else []


def _model_of(estimator: BaseEstimator, trained: Trained) -> BaseEstimator:
    """Make the estimator that holds what was trained on one split."""
    if isinstance(trained, TrainedEstimator):
        return trained.estimator
    return estimator.fitted_copy(trained)


def _fitted_names(estimator: BaseEstimator) -> np.ndarray | None:
    """Return the classes, or the names of the responses, that a fitted estimator learned."""
    model = final_model(estimator)
    if isinstance(model, SupportMeasureMachine):
        return model.fit_.calibration.names
    return np.asarray(model.classes_) if is_classifier(model) else None


def _require_fitted(estimator: BaseEstimator) -> None:
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise OptionError(
            f"folds='prefit' judges fitted models, and this {type(estimator).__name__} is not "
            "fitted. Call fit first, or give a number of folds."
        ) from None
