"""Fitted steps that turn the columns of a file into the numbers that kernels take. Pure NumPy."""

from kmedist.data.preprocessing.conversion import Conversion, require_alike
from kmedist.data.preprocessing.preprocessor import Preprocessor
from kmedist.data.preprocessing.steps import (
    GAP,
    Calendar,
    Impute,
    Indicate,
    OneHot,
    Step,
    TextColumn,
    Transform,
    check_transform,
)

__all__ = [
    "GAP",
    "Calendar",
    "Conversion",
    "Impute",
    "Indicate",
    "OneHot",
    "Preprocessor",
    "Step",
    "TextColumn",
    "Transform",
    "check_transform",
    "require_alike",
]
