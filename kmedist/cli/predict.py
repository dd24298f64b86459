from typing import Annotated, Any

from kmedist.cli.command import Result
from kmedist.cli.inputs import load_predictor, open_data, open_examples
from kmedist.cli.options import (
    Data,
    ModelStore,
    OutputTable,
    Overwrite,
    Positive,
    Reading,
    Running,
    column,
    flag,
)
from kmedist.cli.outputs import as_csv, check_table_output, records, write_table
from kmedist.cli.quantiles import QuantileFlags
from kmedist.errors import OptionError


def predict(
    model: ModelStore,
    data: Data,
    reading: Reading,
    running: Running,
    asking: QuantileFlags,
    positive: Positive = None,
    coverage: Annotated[
        float | None, flag("Of the intervals. [default: 0.9]", metavar="SHARE")
    ] = None,
    by: Annotated[
        str | None, column("Score the subgroups that this column makes within each bag.")
    ] = None,
    output: OutputTable = None,
    overwrite: Overwrite = False,
) -> Result:
    """Predict for each bag. Files are read as they were for `fit`, unless a flag says otherwise."""
    from kmedist.tasks.classification import positive_class

    check_table_output(output, overwrite)
    fitted = load_predictor(model)
    if hasattr(fitted, "predict_distribution"):
        if positive is not None or by is not None:
            raise OptionError(
                "--positive and --by do not apply to a conditional model. Leave them out."
            )
        task, bags = "conditional", open_examples(data, reading, fitted)
        table = _known(bags).assign(**asking.columns(fitted, bags, coverage))
    else:
        if asking != QuantileFlags():
            raise OptionError(
                "--quantiles and --probability need a model from `kmedist conditional`."
            )
        task, (bags, table) = fitted.task, _scored(fitted, data, reading, positive, coverage, by)
    fields: dict[str, Any] = {"task": task, "n_bags": len(bags)}
    if task == "classification":
        fields |= {
            "classes": fitted.classes_.tolist(),
            "positive": positive_class(fitted.classes_, positive),
        }
    if output is not None:
        write_table(table, output)
        return Result(fields | {"path": output}, f"Wrote {len(table):,} predictions to {output}")
    if running.json:
        return Result(fields | {"predictions": records(table)}, "")
    return Result(fields, as_csv(table).removesuffix("\n"))


def _known(data: Any) -> Any:
    """What the data itself says of each example. A plain table's rows count from 0 through its files."""
    import pandas as pd

    from kmedist.cluster.execution import compute
    from kmedist.data.table import Table
    from kmedist.tasks.predictions import label_columns

    if isinstance(data, Table):
        kept = {f"kept_{name}": values for name, values in data.kept.items()}
        known = {
            "id": data.points.array("source_rows"),
            **kept,
            "group": data.groups,
            "weight": data.weights,
        }
    else:
        known = {"id": data.ids, "group": data.groups, "bag_weight": data.bag_weights}
    known = {"id": known["id"], **label_columns(data), **known}
    return pd.DataFrame(
        {name: compute(values) for name, values in known.items() if values is not None}
    )


def _scored(
    fitted: Any, data: str, reading: Reading, positive: Any, coverage: float | None, by: str | None
) -> Any:
    from kmedist.tasks.predictions import prediction_columns

    if by is not None and fitted.level2_ is not None:
        raise OptionError(
            "--by needs a score that is a mean over points. Fit the model with --level2 linear."
        )
    if by is not None and coverage is not None:
        raise OptionError(
            "Intervals hold for whole bags only, so --coverage does not go with --by."
        )
    bags = open_data(data, reading, fitted, keep=by)
    if by is None:
        return bags, _known(bags).assign(**prediction_columns(fitted, bags, positive, coverage))
    return bags, _subgroups(_known(bags), fitted, bags, by, positive)


def _subgroups(table: Any, fitted: Any, bags: Any, by: str, positive: Any) -> Any:
    from kmedist.data import Bags
    from kmedist.data.subgroups import split_bags
    from kmedist.errors import withholding_warnings
    from kmedist.tasks.predictions import prediction_columns

    if not isinstance(bags, Bags):
        raise OptionError(f"--by splits bags of points, and this is {bags}.")
    parts, found = split_bags(bags, by)
    with withholding_warnings():
        columns = prediction_columns(fitted, parts, positive)
    # Probabilities and intervals were calibrated on whole bags.
    columns = {
        name: values for name, values in columns.items() if name.startswith(("prediction", "score"))
    }
    name = f"kept_{by}" if by in (*table, *found, *columns) else by
    table = table.iloc[found.pop("owner")].reset_index(drop=True)
    return table.join(found.rename(columns={"value": name})).assign(**columns)
