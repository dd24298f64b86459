from typing import Annotated, Any

from kmedist.cli.inputs import load_predictor, open_data
from kmedist.cli.options import Data, ModelStore, OutputTable, Overwrite, Positive, Reading, Running, column, flag
from kmedist.cli.outputs import as_csv, check_table_output, records, write_table
from kmedist.cli.running import Result
from kmedist.errors import OptionError


def predict(
    model: ModelStore,
    data: Data,
    reading: Reading,
    running: Running,
    positive: Positive = None,
    coverage: Annotated[float | None, flag("Of a regression's intervals. [default: 0.9]", metavar="SHARE")] = None,
    by: Annotated[str | None, column("Score the subgroups that this column makes within each bag.")] = None,
    output: OutputTable = None,
    overwrite: Overwrite = False,
) -> Result:
    """Predict for each bag. Files are read as they were for `fit`, unless a flag says otherwise."""
    import pandas as pd

    from kmedist.models.classes import positive_class
    from kmedist.models.predictions import label_columns, prediction_columns

    check_table_output(output, overwrite)
    fitted = load_predictor(model)
    if by is not None and fitted.level2_ is not None:
        raise OptionError("--by needs a score that is a mean over points. Fit the model with --level2 linear.")
    if by is not None and coverage is not None:
        raise OptionError("Intervals hold for whole bags only, so --coverage does not go with --by.")
    bags = open_data(data, reading, fitted, keep=by)
    known = {"id": bags.ids, **label_columns(bags), "group": bags.groups, "bag_weight": bags.bag_weights}
    table = pd.DataFrame({name: values for name, values in known.items() if values is not None})
    if by is None:
        table = table.assign(**prediction_columns(fitted, bags, positive, coverage))
    else:
        table = _subgroups(table, fitted, bags, by, positive)
    fields: dict[str, Any] = {"task": fitted.task, "n_bags": len(bags)}
    if fitted.task == "classification":
        fields |= {"classes": fitted.classes_.tolist(), "positive": positive_class(fitted.classes_, positive)}
    if output is not None:
        write_table(table, output)
        return Result(fields | {"path": output}, f"Wrote {len(table):,} predictions to {output}")
    if running.json:
        return Result(fields | {"predictions": records(table)}, "")
    return Result(fields, as_csv(table).removesuffix("\n"))


def _subgroups(table: Any, fitted: Any, bags: Any, by: str, positive: Any) -> Any:
    from kmedist.data import Bags
    from kmedist.data.subgroups import split_bags
    from kmedist.errors import set_aside
    from kmedist.models.predictions import prediction_columns

    if not isinstance(bags, Bags):
        raise OptionError(f"--by splits bags of points, and this is {bags}.")
    parts, found = split_bags(bags, by)
    with set_aside():
        columns = prediction_columns(fitted, parts, positive)
    # Probabilities and intervals were calibrated on whole bags.
    columns = {name: values for name, values in columns.items() if name.startswith(("prediction", "score"))}
    name = f"kept_{by}" if by in (*table, *found, *columns) else by
    table = table.iloc[found.pop("owner")].reset_index(drop=True)
    return table.join(found.rename(columns={"value": name})).assign(**columns)
