"""`kmedist predict`: a stored model's predictions, as a table."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from kmedist.cli.absent import absent_ids, with_absent_lines, with_row_numbers
from kmedist.cli.cohorts import open_cohort
from kmedist.cli.inputs import load_predictor, open_data, open_examples
from kmedist.cli.options import (
    Data,
    ModelStore,
    OutputTable,
    Overwrite,
    Positive,
    Reading,
    Running,
    column_flag,
    flag,
)
from kmedist.cli.outputs import Result
from kmedist.cli.quantiles import QuantileFlags, distribution_columns
from kmedist.cli.resuming import resuming
from kmedist.cli.tables import as_printed_csv, as_records, check_table_output, write_table_parts
from kmedist.errors import OptionError, withholding_warnings

if TYPE_CHECKING:
    import pandas as pd

    from kmedist.data import Collection
    from kmedist.data.table import Table
    from kmedist.models.base import Model

# A long table is made and written in parts of so many rows.
_PART_ROWS = 2**16


def predict(
    model: ModelStore,
    data: Data,
    reading: Reading,
    running: Running,
    quantile_flags: QuantileFlags,
    positive: Positive = None,
    coverage: Annotated[
        float | None, flag("Of the intervals. [default: 0.9]", metavar="SHARE")
    ] = None,
    by: Annotated[
        str | None, column_flag("Score the subgroups that this column makes within each bag.")
    ] = None,
    output: OutputTable = None,
    overwrite: Overwrite = False,
) -> Result:
    """Predict for each bag. Files are read as they were for `fit`, unless a flag says otherwise."""
    import pandas as pd

    from kmedist.data import Collection
    from kmedist.tasks import task_of

    check_table_output(output, overwrite)
    fitted = load_predictor(model)
    fields: dict[str, Any]
    examples: Any
    if hasattr(fitted, "predict_distribution"):
        if positive is not None or by is not None:
            raise OptionError(
                "--positive and --by do not apply to a conditional model. Leave them out."
            )
        examples = open_examples(data, reading, fitted)
        if isinstance(examples, Collection):
            examples = with_row_numbers(examples)
        tabulate = partial(_distribution_table, quantile_flags, coverage)
        fields = {"task": "conditional", "n_bags": len(examples)}
    else:
        _check_smm_flags(fitted, quantile_flags, coverage, by)
        task = task_of(fitted)
        examples = with_row_numbers(open_cohort(data, reading, fitted, partial(open_data, keep=by)))
        if by is None:
            tabulate = partial(_bag_table, positive, coverage)
        else:
            tabulate = partial(_subgroup_table, by, positive)
        fields = {"task": task.name, "n_bags": len(examples)}
        fields |= task.prediction_facts(fitted, positive)
    absent = absent_ids(examples)
    parts = with_absent_lines(tabulate(fitted, examples), absent)
    if output is not None:
        with resuming(output, examples.fingerprint):
            n_rows = write_table_parts(parts, output)
        text = f"Wrote {n_rows - len(absent):,} predictions to {output}"
        if len(absent):
            text += f", and the reasons why {len(absent):,} more ids have none"
        return Result(fields | {"path": output}, text)
    table = pd.concat(parts, ignore_index=True)
    if running.json:
        return Result(fields | {"predictions": as_records(table)}, "")
    return Result(fields, as_printed_csv(table))


def _check_smm_flags(
    model: "Model", quantile_flags: QuantileFlags, coverage: float | None, by: str | None
) -> None:
    """Refuse flags that ask a support measure machine for what it cannot give."""
    if quantile_flags != QuantileFlags():
        raise OptionError("--quantiles and --probability need a model from `kmedist conditional`.")
    if by is not None and hasattr(model, "views_"):
        raise OptionError(
            "--by needs a score that is a mean over points, and an automatic SMM's is not. "
            "Fit the model with --level2 linear."
        )
    if by is not None and model.level2_ is not None:
        raise OptionError(
            "--by needs a score that is a mean over points. Fit the model with --level2 linear."
        )
    if by is not None and coverage is not None:
        raise OptionError(
            "Intervals hold for whole bags only, so --coverage does not go with --by."
        )


def _known_columns(data: "Collection | Table") -> "pd.DataFrame":
    """What the data itself says of each example. A table's rows count from 0 through its files."""
    import pandas as pd

    from kmedist.compute.execution import compute
    from kmedist.data.table import Table
    from kmedist.tasks.outputs import label_columns

    if isinstance(data, Table):
        ids = data.points.array("source_rows")
        others = {f"kept_{name}": values for name, values in data.kept.items()}
        others |= {"group": data.groups, "weight": data.weights}
    else:
        ids = data.ids
        others = {"group": data.groups, "bag_weight": data.bag_weights}
    columns = {"id": ids, **label_columns(data), **others}
    return pd.DataFrame(
        {name: compute(values) for name, values in columns.items() if values is not None}
    )


def _distribution_table(
    flags: QuantileFlags, coverage: float | None, model: "Model", examples: "Collection | Table"
) -> "Iterator[pd.DataFrame]":
    columns = distribution_columns(model.predict_distribution(examples), flags, coverage)
    yield _known_columns(examples).assign(**columns)


def _bag_table(
    positive: str | None, coverage: float | None, model: "Model", bags: "Collection"
) -> "Iterator[pd.DataFrame]":
    """A row of predictions for each bag, with its novelty, and its group if the model had any."""
    import numpy as np

    from kmedist.model_selection.prefit import with_groups_like
    from kmedist.models.scoring import REFIT_FOR_NOVELTY
    from kmedist.tasks import task_of

    grouped = with_groups_like(bags, model)
    columns = task_of(model).prediction_columns(model, grouped, positive, coverage)
    if "novelty" not in columns:
        logging.getLogger("kmedist").info(REFIT_FOR_NOVELTY)
    if grouped.groups is not None:
        columns["group"] = grouped.groups
    for start in range(0, len(bags), _PART_ROWS):
        rows = np.arange(start, min(start + _PART_ROWS, len(bags)))
        part = {name: values[rows] for name, values in columns.items()}
        yield _known_columns(bags.take(rows)).assign(**part)


def _subgroup_table(
    by: str, positive: str | None, model: "Model", bags: "Collection"
) -> "Iterator[pd.DataFrame]":
    """A row of predictions for each subgroup that the column ``by`` makes within each bag."""
    from kmedist.data import Bags
    from kmedist.data.kept_columns import split_bags
    from kmedist.tasks import task_of

    if not isinstance(bags, Bags):
        raise OptionError(f"--by splits bags of points, and this is {bags}.")
    parts, subgroups = split_bags(bags, by)
    with withholding_warnings():
        columns = task_of(model).prediction_columns(model, parts, positive, None)
    # Probabilities and intervals were calibrated on whole bags.
    columns = {
        name: values for name, values in columns.items() if name.startswith(("prediction", "score"))
    }
    known = _known_columns(bags)
    is_taken = by in (*known, *subgroups, *columns)
    subgroups = subgroups.rename(columns={"value": f"kept_{by}" if is_taken else by})
    owners = known.iloc[subgroups.pop("owner")].reset_index(drop=True)
    yield owners.join(subgroups).assign(**columns)
