from typing import Annotated, Any

from typer import Argument

from kmedist.cli.inputs import load_fitted, open_data
from kmedist.cli.options import Data, OutputTable, Overwrite, Positive, Reading, Running
from kmedist.cli.outputs import as_csv, check_table_output, write_table
from kmedist.cli.running import Result


def predict(
    model: Annotated[str, Argument(help="A store that `kmedist fit` wrote.")],
    data: Data,
    reading: Reading,
    running: Running,
    positive: Positive = None,
    output: OutputTable = None,
    overwrite: Overwrite = False,
) -> Result:
    """Predict each bag's class. Files are read as they were for `fit`, unless a flag says otherwise."""
    from kmedist.models.classifier import classes_from_scores
    from kmedist.models.predictions import positive_class, prediction_table

    check_table_output(output, overwrite)
    fitted = load_fitted(model, model_only=True)
    bags, positive = open_data(data, reading, fitted), positive_class(fitted.classes_, positive)
    scores = fitted.decision_function(bags)
    table = prediction_table(bags.ids, fitted.classes_, classes_from_scores(fitted.classes_, scores), scores, positive)
    for name, values in {"bag_weight": bags.bag_weights, "group": bags.groups, "label": bags.labels}.items():
        if values is not None and values.ndim == 1:
            table.insert(1, name, values)
    fields: dict[str, Any] = {"n_bags": len(bags), "classes": fitted.classes_.tolist(), "positive": positive}
    if output is not None:
        write_table(table, output)
        return Result(fields | {"path": output}, f"Wrote {len(bags):,} predictions to {output}")
    if running.json:
        return Result(fields | {"predictions": table.to_dict("records")}, "")
    return Result(fields, as_csv(table).removesuffix("\n"))
