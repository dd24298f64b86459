# SHIM
from typing import Any

from kmedist.tasks import task_of
from kmedist.tasks.outputs import final_model, label_columns, outputs_of

__all__ = ["final_model", "label_columns", "outputs_of"]


def prediction_columns(model: Any, *arguments: Any) -> Any:
    return task_of(model).prediction_columns(model, *arguments)
