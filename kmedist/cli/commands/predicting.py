"""`kmedist predict` and `explain`: a stored model's predictions, and what lies behind them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os.path import abspath
from typing import TYPE_CHECKING, Annotated, Any

from kmedist.cli.options import (
    Data,
    ModelStore,
    OutputTable,
    Overwrite,
    Positive,
    Running,
    column_flag,
    flag,
    parse_number,
    parse_numbers,
)
from kmedist.cli.outputs import Result
from kmedist.cli.tables import (
    as_printed_csv,
    check_table_output,
    resuming,
    write_table,
    write_table_parts,
)
from kmedist.errors import OptionError, withholding_warnings
from kmedist.read.options import ReadOptions
from kmedist.summary import json_records

if TYPE_CHECKING:
    import pandas as pd

    from kmedist.conditional.estimator import ConditionalEmbedding
    from kmedist.data import Collection
    from kmedist.data.table import Table
    from kmedist.learn.smm import SupportMeasureMachine

# A long table is made and written in parts of so many rows.
_PART_ROWS = 2**16
_DEFAULT_QUANTILES = "0.05,0.5,0.95"
_DEFAULT_COVERAGE = 0.9
# How much of an explanation is printed: points of each bag, and rows of the other tables.
_PRINTED_POINTS = 3
_PRINTED_ROWS = 20


@dataclass(frozen=True)
class QuantileFlags:
    """The flags that ask a conditional model for quantiles and probabilities."""

    quantiles: Annotated[
        str | None, flag(f"Of a conditional model. [default: {_DEFAULT_QUANTILES}]", metavar="Q,Q")
    ] = None
    probability: Annotated[
        list[str] | None,
        flag(
            "Of lying in this range; an end may be left out. Repeat it for more.",
            metavar="LOW:HIGH",
        ),
    ] = None


def predict(
    model: ModelStore,
    data: Data,
    reading: ReadOptions,
    running: Running,
    quantile_flags: QuantileFlags,
    positive: Positive = None,
    coverage: Annotated[
        float | None, flag("Of the intervals. [default: 0.9]", metavar="SHARE")
    ] = None,
    times: Annotated[
        str | None,
        flag(
            "For a survival model: when to give the chances of survival. "
            "[default: about the quartiles of the training events]",
            metavar="T,T",
        ),
    ] = None,
    by: Annotated[
        str | None, column_flag("Score the subgroups that this column makes within each bag.")
    ] = None,
    output: OutputTable = None,
    overwrite: Overwrite = False,
) -> Result:
    """Predict for each bag. Files are read as they were for `fit`, unless a flag says otherwise."""
    import pandas as pd

    from kmedist.conditional.estimator import ConditionalEmbedding
    from kmedist.data import Collection
    from kmedist.learn.auto_smm import AutoSMMSurvival
    from kmedist.read.absent import absent_ids, with_absent_lines, with_row_numbers
    from kmedist.read.open import open_data
    from kmedist.read.stored import is_store

    check_table_output(output, overwrite)
    fitted = _load_predictor(model)
    if times is not None:
        if not isinstance(fitted, AutoSMMSurvival):
            raise OptionError("--times needs a survival model, which is fitted with --event.")
        fitted = fitted.reporting_at(parse_numbers("--times", times))
    fields: dict[str, Any]
    if isinstance(fitted, ConditionalEmbedding):
        if positive is not None or by is not None:
            raise OptionError(
                "--positive and --by do not apply to a conditional model. Leave them out."
            )
        examples = with_row_numbers(open_data(data, reading, fitted))
        tables = _distribution_table(fitted, examples, quantile_flags, coverage)
        fields = {"task": "conditional", "n_bags": len(examples)}
    else:
        _check_smm_flags(fitted, quantile_flags, coverage, by)
        if by is not None and not is_store(data):
            reading = replace(reading, keep=[*(reading.keep or ()), by])
        examples = with_row_numbers(open_data(data, reading, fitted, kind=Collection))
        if by is None:
            tables = _bag_table(fitted, examples, positive, coverage)
        else:
            tables = _subgroup_table(fitted, examples, by, positive)
        fields = {"task": fitted.task, "n_bags": len(examples)}
        fields |= fitted.fit_.calibration.column_facts(positive)
    absent = absent_ids(examples)
    # The tables are generators, so that the model runs within ``resuming``.
    parts = with_absent_lines(tables, absent)
    if output is not None:
        with resuming(output, examples.fingerprint):
            n_rows = write_table_parts(parts, output)
        text = f"Wrote {n_rows - len(absent):,} predictions to {output}"
        if len(absent):
            text += f", and the reasons why {len(absent):,} more ids have none"
        return Result(fields | {"path": output}, text)
    table = pd.concat(parts, ignore_index=True)
    if running.json:
        return Result(fields | {"predictions": json_records(table)}, "")
    return Result(fields, as_printed_csv(table))


def _load_predictor(path: str) -> "SupportMeasureMachine | ConditionalEmbedding":
    """Open a stored model that predicts. A search gives its best model."""
    from kmedist.conditional.estimator import ConditionalEmbedding
    from kmedist.learn.smm import SupportMeasureMachine
    from kmedist.learn.tasks import final_model
    from kmedist.loading import load

    stored = load(path)
    predictor = final_model(stored)
    if isinstance(predictor, SupportMeasureMachine | ConditionalEmbedding):
        return predictor
    if stored.kind == "model":
        contents = f"a {type(stored).__name__}, which does not predict"
    else:
        contents = f"{stored.kind}, not a model"
    raise OptionError(f"{path} holds {contents}. Give the model first, then the data.")


def _check_smm_flags(
    model: "SupportMeasureMachine",
    quantile_flags: QuantileFlags,
    coverage: float | None,
    by: str | None,
) -> None:
    """Refuse flags that ask a support measure machine for what it cannot give."""
    from kmedist.learn.auto_smm import AutoSMM

    if quantile_flags != QuantileFlags():
        raise OptionError("--quantiles and --probability need a model from `kmedist conditional`.")
    if by is None:
        return
    if isinstance(model, AutoSMM):
        raise OptionError(
            "--by needs a score that is a mean over points, and an automatic SMM's is not. "
            "Fit the model with --level2 linear."
        )
    if model.level2_ is not None:
        raise OptionError(
            "--by needs a score that is a mean over points. Fit the model with --level2 linear."
        )
    if coverage is not None:
        raise OptionError(
            "Intervals hold for whole bags only, so --coverage does not go with --by."
        )


def _known_columns(data: "Collection | Table") -> "pd.DataFrame":
    """Tabulate each example's id, labels and other roles. A table's rows are numbered from 0."""
    import pandas as pd

    from kmedist.compute.execution import compute
    from kmedist.data.table import Table
    from kmedist.learn.labels import id_columns, label_columns

    if isinstance(data, Table):
        ids = {"id": data.points.array("source_rows")}
        others = {f"kept_{name}": values for name, values in data.kept.items()}
        others |= {"group": data.groups, "weight": data.weights}
    else:
        ids = id_columns(data)
        others = {"group": data.groups, "bag_weight": data.bag_weights}
    columns = {**ids, **label_columns(data), **others}
    return pd.DataFrame(
        {name: compute(values) for name, values in columns.items() if values is not None}
    )


def _distribution_table(
    model: "ConditionalEmbedding",
    examples: "Collection | Table",
    flags: QuantileFlags,
    coverage: float | None,
) -> "Iterator[pd.DataFrame]":
    """Yield each response's mean, interval and quantiles; then the probabilities, and ``far``."""
    distributions = model.predict_distribution(examples)
    outputs = distributions.outputs
    n_queries = len(distributions)
    if coverage is None:
        coverage = _DEFAULT_COVERAGE
    levels = parse_numbers("--quantiles", flags.quantiles or _DEFAULT_QUANTILES)
    ranges = {text: _parse_range(text, len(outputs)) for text in flags.probability or ()}
    quantiles = distributions.quantile(levels).reshape(n_queries, len(levels), -1)
    means = distributions.mean().reshape(n_queries, -1)
    intervals = distributions.interval(coverage).reshape(n_queries, -1, 2)
    columns = {}
    for output, name in enumerate(outputs):
        suffix = f"_{name}" if len(outputs) > 1 else ""
        columns[f"prediction{suffix}"] = means[:, output]
        columns[f"lower{suffix}"] = intervals[:, output, 0]
        columns[f"upper{suffix}"] = intervals[:, output, 1]
        for position, level in enumerate(levels):
            columns[f"quantile_{level:g}{suffix}"] = quantiles[:, position, output]
    for text, (lows, highs) in ranges.items():
        columns[f"probability_{text}"] = distributions.probability(lows, highs)
    columns["far"] = distributions.diagnostics.far.to_numpy()
    yield _known_columns(examples).assign(**columns)


def _parse_range(text: str, n_outputs: int) -> tuple[list[float], list[float]]:
    """Parse a range such as ``1:2,:5`` into each response's lower end, and its upper end."""
    sides = [side.split(":") for side in text.split(",")]
    if len(sides) != n_outputs or any(len(ends) != 2 for ends in sides):
        raise OptionError(
            f"--probability takes LOW:HIGH for each of {n_outputs} response(s), "
            f"with commas between, not {text!r}."
        )
    lows = [parse_number("--probability", low or "-inf") for low, _ in sides]
    highs = [parse_number("--probability", high or "inf") for _, high in sides]
    return lows, highs


def _bag_table(
    model: "SupportMeasureMachine", bags: "Collection", positive: str | None, coverage: float | None
) -> "Iterator[pd.DataFrame]":
    """Yield, in parts, a row for each bag: its predictions, its novelty and any group."""
    import numpy as np

    from kmedist.learn.evaluation.cohorts import with_groups_like
    from kmedist.store.upgrade import REFIT_FOR_NOVELTY

    grouped = with_groups_like(bags, model)
    columns = model.prediction_columns(grouped, positive, coverage)
    if "novelty" not in columns:
        logging.getLogger("kmedist").info(REFIT_FOR_NOVELTY)
    if grouped.groups is not None:
        columns["group"] = grouped.groups
    for start in range(0, len(bags), _PART_ROWS):
        rows = np.arange(start, min(start + _PART_ROWS, len(bags)))
        part = {name: values[rows] for name, values in columns.items()}
        yield _known_columns(bags.take(rows)).assign(**part)


def _subgroup_table(
    model: "SupportMeasureMachine", bags: "Collection", by: str, positive: str | None
) -> "Iterator[pd.DataFrame]":
    """Yield a row of predictions for each subgroup that the column ``by`` makes within each bag."""
    from kmedist.data import Bags
    from kmedist.data.kept_columns import split_bags

    if not isinstance(bags, Bags):
        raise OptionError(f"--by splits bags of points, and this is {bags}.")
    parts, subgroups = split_bags(bags, by)
    with withholding_warnings():
        columns = model.prediction_columns(parts, positive, None)
    # Probabilities and intervals were calibrated on whole bags.
    columns = {
        name: values for name, values in columns.items() if name.startswith(("prediction", "score"))
    }
    known = _known_columns(bags)
    is_taken = by in (*known, *subgroups, *columns)
    subgroups = subgroups.rename(columns={"value": f"kept_{by}" if is_taken else by})
    owners = known.iloc[subgroups.pop("owner")].reset_index(drop=True)
    yield owners.join(subgroups).assign(**columns)


def explain(
    model: ModelStore,
    data: Data,
    reading: ReadOptions,
    running: Running,
    top: Annotated[
        int | None, flag("Points for each bag. [default: 3, or all with -o]", metavar="K")
    ] = None,
    target: Annotated[
        str | None,
        flag(
            "The class or output whose score to explain.", "--target", "--positive", metavar="NAME"
        ),
    ] = None,
    output: Annotated[
        str | None, flag("Write the points here.", "-o", "--output", metavar="CSV|PARQUET")
    ] = None,
    by_column: Annotated[
        str | None, flag("Write each column's share of each bag's score.", metavar="CSV|PARQUET")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Show which points and which columns give each bag its score."""
    from kmedist.conditional.estimator import ConditionalEmbedding
    from kmedist.data import Collection
    from kmedist.read.absent import absent_ids, with_absent_lines, with_row_numbers
    from kmedist.read.open import open_data

    check_table_output(output, overwrite)
    check_table_output(by_column, overwrite)
    if output is not None and by_column is not None and abspath(output) == abspath(by_column):
        raise OptionError(f"-o and --by-column both name {output}. Give each a file of its own.")
    fitted = _load_predictor(model)
    if isinstance(fitted, ConditionalEmbedding):
        raise OptionError(
            f"{model} is a conditional model, and only support measure machines can be explained."
        )
    n_points = _PRINTED_POINTS if top is None and output is None else top
    bags = with_row_numbers(open_data(data, reading, fitted, kind=Collection))
    explanation = fitted.explain(bags, top=n_points, target=target)
    [by_bag] = with_absent_lines([explanation.bags], absent_ids(bags))
    # Weighing the columns costs several predictions, which a file of points does not need.
    tables = {"columns": explanation.columns} if output is None or by_column is not None else {}
    tables["bags"] = by_bag
    fields = {
        "task": fitted.task,
        "n_bags": len(explanation.bags),
        "linearised": explanation.linearised,
    }
    if explanation.linearised:
        meaning = "A point's score says where more points like it would move its bag's score."
    else:
        meaning = "A point's score is the one that it would get as a bag of its own."
    paragraphs = [
        f"{meaning} All of a bag's contributions add up to its score. A high score speaks for the "
        "target, which is not the bag's own label."
    ]
    paragraphs += [_table_text(name.title(), each, _PRINTED_ROWS) for name, each in tables.items()]
    if output is None:
        tables["points"] = explanation.points
        paragraphs.append(_table_text("Points", explanation.points, len(explanation.points)))
    else:
        write_table(explanation.points, output)
        fields["path"] = output
        paragraphs.append(f"Wrote {len(explanation.points):,} points to {output}")
    if by_column is not None:
        shares = explanation.by_column.rename(columns=str).rename(columns={"id": "column_id"})
        write_table(shares.reset_index(), by_column)
        fields["by_column"] = by_column
        paragraphs.append(f"Wrote the shares of {shares.shape[1]:,} columns to {by_column}")
    if running.json:
        fields |= {name: json_records(table) for name, table in tables.items()}
    return Result(fields, "\n\n".join(paragraphs))


def _table_text(title: str, table: "pd.DataFrame", max_rows: int) -> str:
    """Format a table's first rows under a title, and say how many more there are."""
    shown = table.head(max_rows)
    shown = shown.fillna(dict.fromkeys(shown.select_dtypes("string"), ""))
    lines = [title, shown.to_string(index=False, na_rep="", float_format="{:.4g}".format)]
    if len(table) > max_rows:
        lines.append(f"... and {len(table) - max_rows:,} more, which --json lists")
    return "\n".join(lines)
