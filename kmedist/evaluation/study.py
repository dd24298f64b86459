"""The steps of ``evaluate``: an estimator and its baselines, on the same bags and folds."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from kmedist import context
from kmedist.data import Collection, Distributions
from kmedist.data.copies import copy_codes
from kmedist.data.covariates import Covariates, counts_points, covariate_names
from kmedist.data.sampling import limit_sizes
from kmedist.data.table import Table
from kmedist.errors import OptionError, withholding_warnings
from kmedist.evaluation.baselines import (
    BASELINES,
    Baseline,
    BaselinesLike,
    named_baselines,
    point_machine,
)
from kmedist.evaluation.foreign_inputs import (
    bags_as_table,
    domain_context,
    foreign_inputs,
    needs_table,
)
from kmedist.evaluation.pvalues import evaluation_pvalue
from kmedist.model_selection.bag_sizes import size_limit
from kmedist.model_selection.cross_validation import (
    BaselineSetting,
    CrossFit,
    ForeignFitter,
    Memo,
    cross_predict,
    trivial_outputs,
)
from kmedist.model_selection.dependence import Dependence
from kmedist.model_selection.design import Design, joined_groups, sample_jackknife, with_groups
from kmedist.model_selection.prefit import (
    predict_cohort,
    unnamed_replicates,
    with_groups_like,
    with_labels_like,
    without_training_bags,
)
from kmedist.model_selection.results import CVResult, summarise
from kmedist.model_selection.splits import CVLike
from kmedist.models.auto import AutoSMM
from kmedist.read.formats.frames import as_frame, is_frame
from kmedist.read.open import as_collection
from kmedist.tasks import task_of
from kmedist.tasks.outputs import final_model, outputs_of
from kmedist.tasks.targets import Label, drop_zero_weights, known_labels, weights_of, with_targets
from kmedist.typing import DataLike


class Study:
    """An estimator, and the labelled bags that it is judged on."""

    def __init__(
        self,
        estimator: BaseEstimator,
        X: DataLike,
        y: ArrayLike | None,
        groups: ArrayLike | None,
        positive: Label | None,
        is_prefit: bool,
        seed: int,
    ) -> None:
        self._estimator = estimator
        self._task = task_of(estimator)
        X = as_frame(X) if is_frame(X) else X
        self._X = X
        self._seed = seed
        examples = X
        step = domain_context(estimator)
        if step is not None and not isinstance(X, Table):
            examples, domains = step._separate_groups(X)
            if groups is None:
                groups = domains
        if is_prefit:
            _require_fitted(estimator)
            examples = with_groups_like(as_collection(examples, estimator), estimator)
            if y is None:
                examples = with_labels_like(examples, estimator)
        self._all_bags = with_targets(examples, self._task.as_labels(y), None, groups)
        n_given = np.count_nonzero(weights_of(self._all_bags))
        if is_prefit:
            self._all_bags = without_training_bags(self._all_bags, estimator)
        whole_bags = drop_zero_weights(self._all_bags)
        self._n_seen = n_given - len(whole_bags)
        # Thinning would hide copies, and a dry run must not read all the points.
        self._copies = None if context.current().dry_run_folder else copy_codes(whole_bags)
        self._all_bags = self._without_telling_sizes(self._all_bags)
        bags = drop_zero_weights(self._all_bags)
        if is_prefit:
            self._scorer = self._task.scorer_for(final_model(estimator), bags, positive)
        else:
            self._scorer = self._task.scorer(bags, positive)
        self._bags = self._scorer.data

    def _without_telling_sizes(self, bags: Collection) -> Collection:
        """Thin the bags if their sizes would give the labels away, to the model or a baseline."""
        if counts_points(self._covariate_names, bags):
            return bags
        labels = known_labels(bags)
        are_classes = self._task.predicts_classes or labels.dtype == object
        return limit_sizes(bags, size_limit(bags, labels, are_classes, self._seed))

    @property
    def _covariate_names(self) -> list[str]:
        is_automatic = isinstance(self._estimator, AutoSMM)
        return covariate_names(self._estimator.covariates) if is_automatic else []

    @cached_property
    def _covariates(self) -> Covariates | None:
        """The model's covariates, which baselines on tables get too."""
        names = self._covariate_names
        return Covariates.fit(self._bags, names, self._seed) if names else None

    def cross_validate(
        self,
        folds: "CVLike | str",
        n_repeats: int,
        baselines: "BaselinesLike | None",
        n_permutations: int,
    ) -> CVResult:
        bags = self._bags
        scorer = self._scorer
        rivals = named_baselines(baselines, bags, self._estimator, self._task)
        counted = weights_of(self._all_bags) > 0
        design = Design.from_folds(folds, n_repeats, scorer, counted, self._copies, self._seed)
        repeats = design.rebalanced_repeats(self._task, scorer, self._seed)

        bags = with_groups(scorer, design.inner_groups()).data
        memo: Memo | None = {} if n_permutations else None
        cross_fit = self._cross_fit_of(self._estimator, memo)
        is_search = hasattr(self._estimator, "param_grid")
        held_out = cross_predict(
            cross_fit, bags, repeats, "Cross-validating", "the model", is_search
        )
        outputs = dict(held_out.baselines)
        for name, rival in rivals.items():
            fits = self._rival(rival, bags)
            outputs[name] = cross_predict(fits, bags, repeats, "Baseline", name, is_search).outputs
        outputs[scorer.trivial_name] = [trivial_outputs(scorer, repeat) for repeat in repeats]
        held_out = held_out._replace(baselines=outputs)
        result = summarise(self._task, scorer, held_out, False, design.jackknife(scorer))
        result._record.notes.extend(design.notes(repeats, scorer))
        if memo is None:
            return result
        # Rebalancing follows the true labels, so the test takes the splits without it.
        pvalue = evaluation_pvalue(
            self._estimator,
            with_groups(scorer, design.groups),
            design.repeats[0],
            held_out.outputs[0],
            (cross_fit, memo),
            n_permutations,
            self._seed,
        )
        return replace(result, pvalue=pvalue)

    def judge_fitted(self, baselines: "BaselinesLike | None", n_permutations: int) -> CVResult:
        replicates = unnamed_replicates(self._bags, self._estimator, n_permutations > 0)
        outputs = {}
        rivals = named_baselines(baselines or [], self._bags, self._estimator, self._task)
        for name, rival in rivals.items():
            if isinstance(rival, str):
                raise OptionError(
                    f"The baseline {name} would need the training bags. With folds='prefit', give "
                    "fitted estimators, as {name: estimator}."
                )
            _require_fitted(rival)
            _require_same_classes(name, rival, self._scorer.classes)
            inputs = self._inputs(rival)
            if isinstance(inputs, Collection) and needs_table(rival):
                raise OptionError(
                    f"The baseline {name!r} was fitted to a table, and cannot read bags. Fit it "
                    "in a pipeline that begins with a MeanEmbedding or a FunctionTransformer."
                )
            with withholding_warnings():
                outputs[name] = outputs_of(rival, inputs)
            outputs[name].pop("novelty", None)
        inputs = self._inputs(self._estimator)
        held_out = predict_cohort(self._estimator, inputs, self._scorer, outputs)
        groups = joined_groups(self._bags.groups, self._copies)
        jackknife = sample_jackknife(groups, Dependence.from_bags(self._bags), False)
        jackknife = replace(jackknife, replicates=replicates)
        result = summarise(self._task, self._scorer, held_out, True, jackknife)
        if self._n_seen:
            note = f"{self._n_seen:,} bags were left out: they or their subjects were in training."
            result._record.notes.append(note)
        if not n_permutations:
            return result
        pvalue = evaluation_pvalue(
            self._estimator,
            with_groups(self._scorer, groups),
            held_out.repeats[0],
            held_out.outputs[0],
            None,
            n_permutations,
            self._seed,
        )
        return replace(result, pvalue=pvalue)

    def _inputs(self, estimator: BaseEstimator) -> DataLike:
        if hasattr(estimator, "_cross_fit"):
            return self._bags
        return foreign_inputs(estimator, self._X, self._all_bags)

    def _cross_fit_of(self, estimator: BaseEstimator, memo: Memo | None) -> CrossFit:
        if hasattr(estimator, "_cross_fit"):
            return partial(estimator._cross_fit, memo=memo)
        return ForeignFitter(estimator, self._inputs(estimator), self._task)._cross_fit

    def _rival(self, baseline: Baseline, bags: Collection) -> CrossFit:
        if isinstance(baseline, str):
            assert isinstance(bags, Distributions)
            machine = point_machine(self._estimator, self._task, self._seed)
            setting = BaselineSetting(bags, machine, self._covariates, self._seed)
            return BASELINES[baseline](setting)._cross_fit
        if hasattr(baseline, "_cross_fit"):
            return baseline._cross_fit
        inputs = self._inputs(baseline)
        if isinstance(inputs, Collection) and needs_table(baseline):
            inputs = bags_as_table(inputs, self._covariates)
        return ForeignFitter(baseline, inputs, self._task)._cross_fit


def _require_fitted(estimator: BaseEstimator) -> None:
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise OptionError(
            f"folds='prefit' judges fitted models, and this {type(estimator).__name__} is not "
            "fitted. Call fit first, or give a number of folds."
        ) from None


def _require_same_classes(name: str, rival: BaseEstimator, classes: list[Label] | None) -> None:
    if hasattr(rival, "classes_") and np.asarray(rival.classes_).tolist() != classes:
        raise OptionError(f"The baseline {name!r} has other classes than the model. Fit it again.")
