"""The flags that several commands share, and how their text becomes the library's arguments.

``--help`` does not import the library, so it cannot list the losses and tasks that are registered.
It gives examples, and the error for a wrong name lists them all.
"""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NewType

from typer import Argument, Option

from kmedist.errors import OptionError
from kmedist.kernel_names import KERNEL_MODULES
from kmedist.read.options import OPTIONS
from kmedist.read.options import ReadOptions as ReadOptions

if TYPE_CHECKING:
    from kmedist.typing import FeaturesLike, KernelLike

# The names of the parameters whose flags were on the command line, even at their default values.
GivenFlags = NewType("GivenFlags", frozenset[str])

*_FIRST_KERNELS, _LAST_KERNEL = KERNEL_MODULES
_KERNEL_NAMES = f"{', '.join(_FIRST_KERNELS)} or {_LAST_KERNEL}"


def flag(text: str, *names: str, metavar: str | None = None) -> Any:
    """Make a flag with this help text. Without ``names`` it is spelled as its parameter is."""
    return Option(*names, help=text, metavar=metavar)


def column_flag(text: str) -> Any:
    """Make a flag that names one column."""
    return flag(text, metavar="COLUMN")


def flag_of(name: str) -> str:
    """Spell a parameter's name as its flag."""
    return "-C" if name == "c" else f"--{name.replace('_', '-')}"


# The values of a flag that may be given more than once.
Repeated = list[str] | None
Data = Annotated[str, Argument(help="A file, a folder, a quoted glob or a store.")]
# A command whose parameter is ``Data`` also takes these in its place, and gets them by name.
Tables = Annotated[
    Repeated,
    flag(
        "One of several tables for the same bags, in place of DATA.", "--table", metavar="NAME=PATH"
    ),
]
ModelStore = Annotated[str, Argument(help="A store that `kmedist fit` wrote.")]
Overwrite = Annotated[bool, flag("Replace a different result at the output path.", "--overwrite")]
Append = Annotated[bool, flag("Add to what the output store has.", "--append")]
OutputStore = Annotated[str, flag("The Zarr store to write.", "-o", "--output", metavar="STORE")]
OutputTable = Annotated[
    str | None, flag("Write each bag's prediction here.", "-o", "--output", metavar="CSV|PARQUET")
]
Like = Annotated[
    str | None,
    flag("Reuse the kernel and features of this earlier result or model.", metavar="STORE"),
]
Report = Annotated[
    str | None, flag("Write a self-contained HTML page about the result.", metavar="FILE")
]
Other = Annotated[str | None, Argument(help="A second collection, read in the same way.")]
Permutations = Annotated[
    int, flag("Give a p-value, from this many permutations of the labels.", metavar="N")
]
Positive = Annotated[
    str | None, flag("Of two classes, the one that high scores point to.", metavar="CLASS")
]


def data_or_tables(data: str | None, tables: Repeated) -> str | dict[str, str]:
    """Give a command's DATA, or else the path of each --table by its name."""
    if bool(data) == bool(tables):
        raise OptionError(
            "Give the data: one file, folder or store; or else each table, as --table NAME=PATH."
        )
    paths: dict[str, str] = {}
    for text in tables or ():
        name, _, path = text.partition("=")
        if not name or not path or name in paths:
            raise OptionError(f"--table takes NAME=PATH, with each name once, not {text!r}.")
        paths[name] = path
    return data or paths


def listed_names(values: Repeated) -> list[str]:
    """Give the names in all the values of a flag, each of which may list several."""
    names = [name.strip() for listed in values or () for name in listed.split(",")]
    return [name for name in names if name]


# The type that Typer parses, for each form of a reading option.
_FLAG_TYPES = {
    "text": str | None,
    "repeated": Repeated,
    "integer": int | None,
    "switch": bool | None,
    "toggle": bool | None,
}


def reading_flags() -> list[inspect.Parameter]:
    """Make a keyword parameter for each of the reader's options, from the reader's own table."""
    parameters = []
    for name, option in OPTIONS.items():
        spelling = flag_of(name)
        names = {"switch": [spelling], "toggle": [f"{spelling}/{flag_of(f'no_{name}')}"]}
        described = flag(option.help, *names.get(option.form, ()), metavar=option.metavar)
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[_FLAG_TYPES[option.form], described],
            )
        )
    return parameters


@dataclass(frozen=True)
class KernelFlags:
    """The kernel between points, its precision, and the seed."""

    kernel: Annotated[
        str,
        flag(
            f"The kernel between points: {_KERNEL_NAMES}, with any parameters as in matern:nu=2.5.",
            metavar="NAME",
        ),
    ] = "auto"
    lengthscale: Annotated[
        str, flag("auto, one number, or one for each column.", metavar="L[,L...]")
    ] = "auto"
    dtype: Annotated[str, flag("float32 or float64.", metavar="TYPE")] = "float32"
    seed: Annotated[int, flag("The seed of every random choice.", metavar="N")] = 0

    def chosen_kernel(self) -> "KernelLike":
        """Give the kernel of --kernel, with any --lengthscale."""
        from kmedist.kernels import as_kernel

        kernel = parse_kernel(self.kernel)
        if self.lengthscale == "auto":
            return kernel
        lengths = parse_numbers("--lengthscale", self.lengthscale)
        lengthscale = lengths if len(lengths) > 1 else lengths[0]
        return as_kernel(kernel).with_params(lengthscale=lengthscale)


@dataclass(frozen=True)
class Embedding(KernelFlags):
    """The kernel, and the features that approximate it."""

    features: Annotated[
        str | None,
        flag("auto, random, nystrom, exact, or views (for the automatic SMM).", metavar="NAME"),
    ] = None
    n_components: Annotated[int | None, flag("How many features. [default: 1024]", metavar="N")] = (
        None
    )

    def arguments(self, default_features: str = "auto") -> dict[str, Any]:
        """Give the keyword arguments that ``embed``, ``gram`` and the estimators share."""
        features = self._chosen_features(default_features)
        return {
            "kernel": self.chosen_kernel(),
            "features": features,
            "dtype": self.dtype,
            "random_state": self.seed,
        }

    def gram_arguments(self, *inputs: object) -> dict[str, Any]:
        """Give the keyword arguments of a Gram matrix or of distances, which are exact by default.

        ``inputs`` are the opened data and any --like. The library uses their feature map even when
        it is asked for none, so an explicit --features exact is refused here if they have one.
        """
        arguments = self.arguments(default_features="exact")
        asked_for_exact = bool(self.features) and arguments["features"] is None
        if asked_for_exact and any(map(_has_feature_map, inputs)):
            raise OptionError(
                "--features exact conflicts with the feature map of the embeddings or of --like."
            )
        return arguments

    def _chosen_features(self, default: str) -> "FeaturesLike | None":
        """Give the feature map of --features, with any --n-components. None is the exact kernel."""
        from kmedist.kernels.features import as_feature_map

        name = self.features or default
        is_exact = name.lower() in ("exact", "none")
        if self.n_components is None:
            return None if is_exact else name
        features = None if is_exact else as_feature_map(name)
        if features is None:
            raise OptionError("--n-components needs --features random or --features nystrom.")
        return features.with_params(n_components=self.n_components)


def _has_feature_map(source: object) -> bool:
    """Say whether data or a fitted model was computed with approximate features."""
    from kmedist.data import Embeddings, Gram
    from kmedist.data.space import Space
    from kmedist.learn.model import Model

    return (
        isinstance(source, Embeddings | Gram | Model)
        and Space.from_result(source).features is not None
    )


@dataclass(frozen=True)
class Modelling(Embedding):
    """The kernel and its features, the task, and the parameters of its estimator."""

    auto: Annotated[
        bool | None,
        flag(
            "The automatic SMM, or an SMM on one kernel. Flags that set a kernel or its machine "
            "imply --no-auto. [default: automatic, wherever it applies]",
            "--auto/--no-auto",
        ),
    ] = None
    covariates: Annotated[
        Repeated,
        flag("Also learn from these columns with one value for each bag, or size.", metavar="A,B"),
    ] = None
    level2: Annotated[
        str | None, flag("The kernel between bags, as for --kernel. [default: rbf]", metavar="NAME")
    ] = None
    c: Annotated[
        str, flag("The cost of a margin error, or auto.", "-C", "--C", metavar="NUMBER")
    ] = "auto"
    solver: Annotated[str, flag("auto, libsvm or distributed.", metavar="NAME")] = "auto"
    tol: Annotated[
        float | None, flag("The relative duality gap to reach. [default: 1e-4]", metavar="NUMBER")
    ] = None
    max_iter: Annotated[int, flag("The most iterations of the solver.", metavar="N")] = 300
    task: Annotated[
        str | None,
        flag(
            "What to learn, such as classification, regression, survival, ranking or anomaly. "
            "[default: from the label]",
            metavar="NAME",
        ),
    ] = None
    order: Annotated[
        str | None, flag("Rank by labels that are text, lowest first.", metavar="A,B,C")
    ] = None
    tune: Annotated[
        bool, flag("Search over the lengthscale and level 2, as well as C.", "--tune")
    ] = False
    loss: Annotated[
        str | None,
        flag(
            "The loss, such as hinge, squared_hinge or logistic; or, for regression, ridge or "
            "epsilon_insensitive.",
            metavar="NAME",
        ),
    ] = None
    class_weight: Annotated[
        str | None, flag("balanced, or CLASS=WEIGHT,...", metavar="WEIGHTS")
    ] = None
    epsilon: Annotated[
        float | None, flag("The error that epsilon_insensitive forgives.", metavar="NUMBER")
    ] = None
    nu: Annotated[
        float | None, flag("The ν of anomaly detection. [default: 0.5]", metavar="SHARE")
    ] = None
    contamination: Annotated[
        float | None,
        flag("The share of new ordinary bags to flag. [default: 0.1]", metavar="SHARE"),
    ] = None

    @property
    def covariate_names(self) -> list[str]:
        """All the names that --covariates lists."""
        return listed_names(self.covariates)


@dataclass(frozen=True)
class Running:
    """Where a command runs and how it answers. Every command has these flags."""

    scheduler: Annotated[
        str | None,
        flag(
            "Run on this Dask scheduler.", "--scheduler", "--scheduler-file", metavar="ADDRESS|FILE"
        ),
    ] = None
    workers: Annotated[
        int | None, flag("Start this many local workers (or wait for them).", metavar="N")
    ] = None
    memory: Annotated[
        str | None, flag("Each local worker's memory, such as 2GB.", metavar="SIZE")
    ] = None
    tls_ca_file: Annotated[
        str | None, flag("The cluster's certificate authority.", metavar="FILE")
    ] = None
    tls_cert: Annotated[str | None, flag("This client's certificate.", metavar="FILE")] = None
    tls_key: Annotated[
        str | None, flag("Its private key, unless that is in the same file.", metavar="FILE")
    ] = None
    dry_run: Annotated[
        bool, flag("Print the plan of the first long stage, and write nothing.", "--dry-run")
    ] = False
    json: Annotated[bool, flag("Print the result, warnings and errors as JSON.", "--json")] = False


def parse_number(flag: str, text: str) -> float:
    """Parse one number. The error for anything else names the flag."""
    try:
        return float(text)
    except ValueError:
        raise OptionError(f"{flag} takes a number, not {text!r}.") from None


def parse_numbers(flag: str, text: str) -> list[float]:
    """Parse numbers with commas between."""
    return [parse_number(flag, item) for item in text.split(",")]


def parse_kernel(text: str) -> "KernelLike":
    """Parse a name, or a name with parameters such as ``polynomial:degree=3,offset=0``."""
    from kmedist.kernels import as_kernel

    name, _, assignments = text.partition(":")
    if not assignments:
        return name
    parameters = {}
    for assignment in assignments.split(","):
        key, _, digits = assignment.partition("=")
        value = parse_number(key, digits)
        parameters[key.strip()] = int(value) if value.is_integer() else value
    return as_kernel(name).with_params(**parameters)


def parse_level2(text: str) -> "KernelLike | None":
    """Parse a kernel as ``parse_kernel`` does, or "none"."""
    return None if text.lower() == "none" else parse_kernel(text)


def parse_class_weight(text: str) -> str | dict[str, float]:
    """Parse the word "balanced", or weights such as ``sick=3,well=1``."""
    if text == "balanced":
        return text
    weights = {}
    for assignment in text.split(","):
        name, _, digits = assignment.rpartition("=")
        weights[name.strip()] = parse_number("--class-weight", digits)
    return weights


def load_like(path: str | None) -> Any:
    """Open the store that --like names, if it names one."""
    from kmedist.loading import load

    return load(path) if path else None
