"""The arguments, flags and groups of flags that several commands share.

``--help`` does not import the library, so it cannot list the losses and tasks that are registered.
It gives examples, and the error for a wrong name lists them all.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

from typer import Argument, Option

from kmedist.kernel_names import KERNEL_MODULES

*_FIRST_KERNELS, _LAST_KERNEL = KERNEL_MODULES
_KERNEL_NAMES = f"{', '.join(_FIRST_KERNELS)} or {_LAST_KERNEL}"


def flag(text: str, *names: str, metavar: str | None = None) -> Any:
    """A flag with this help text. Without ``names`` it is spelled as its parameter is."""
    return Option(*names, help=text, metavar=metavar)


def column_flag(text: str) -> Any:
    """A flag that names one column."""
    return flag(text, metavar="COLUMN")


def columns_flag(text: str) -> Any:
    """A flag that lists columns, by name or by pattern."""
    return flag(text, metavar="A,B,C*")


# The values of a flag that may be given more than once.
Repeated = list[str] | None
Data = Annotated[str, Argument(help="A file, a folder, a quoted glob or a store.")]
ModelStore = Annotated[str, Argument(help="A store that `kmedist fit` wrote.")]
Overwrite = Annotated[bool, flag("Replace a different result at the output path.", "--overwrite")]
Append = Annotated[bool, flag("Add these bags to those that the output store has.", "--append")]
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


def listed_names(values: Repeated) -> list[str]:
    """The names in all the values of a flag, each of which may list several."""
    names = [name.strip() for listed in values or () for name in listed.split(",")]
    return [name for name in names if name]


@dataclass(frozen=True)
class Reading:
    """How to read files. ``read_bags`` and ``read_gaussians`` have the same options."""

    bag: Annotated[
        str | None,
        column_flag(
            "The column that says which bag a row is in, or A,B. [default: a file is a bag]"
        ),
    ] = None
    window: Annotated[
        str | None, flag("Divide the bags by time, as in time:1D.", metavar="COLUMN:WIDTH")
    ] = None
    label: Annotated[
        str | None,
        column_flag("The column of labels, in the data or the label table; or A,B for several."),
    ] = None
    label_from: Annotated[
        str | None,
        flag(
            "For a label that varies: mean, median, sum, min, max, first, last or mode.",
            metavar="HOW",
        ),
    ] = None
    label_table: Annotated[str | None, flag("A table with a row for each bag.", metavar="FILE")] = (
        None
    )
    label_key: Annotated[
        str | None, column_flag("The field to look up in the label table, or its column of ids.")
    ] = None
    group: Annotated[
        str | None,
        column_flag(
            "Bags with the same value stay together in every split; or none. "
            "[default: any subject that is found]"
        ),
    ] = None
    weight: Annotated[
        str | None, column_flag("The column of points' weights within their bag.")
    ] = None
    bag_weight: Annotated[str | None, column_flag("The column of whole bags' weights.")] = None
    name_pattern: Annotated[
        str | None, flag("Fields in file names: '{person}_{visit}'.", metavar="PATTERN")
    ] = None
    columns: Annotated[Repeated, columns_flag("The measurements. [default: all other columns]")] = (
        None
    )
    exclude: Annotated[Repeated, columns_flag("Columns to leave out.")] = None
    keep: Annotated[
        Repeated, columns_flag("Columns to carry along, which are no measurements.")
    ] = None
    categorical: Annotated[
        Repeated, columns_flag("Columns to one-hot encode, even if they hold numbers.")
    ] = None
    dates: Annotated[
        Repeated, flag("Dates, to use as a trend and as cycles.", metavar="COLUMNS[=FORMAT]")
    ] = None
    missing: Annotated[
        str | None,
        flag(
            "refuse, drop, impute, or indicate (impute and mark). [default: refuse]",
            metavar="POLICY",
        ),
    ] = None
    na_values: Annotated[
        str | None, flag("Further spellings of a missing value.", metavar="A,B")
    ] = None
    transform: Annotated[Repeated, flag("log1p or arcsinh:COFACTOR.", metavar="[COLUMNS=]NAME")] = (
        None
    )
    compensate: Annotated[bool, flag("Apply each FCS file's spillover matrix.", "--compensate")] = (
        False
    )
    entry: Annotated[
        str | None, flag("The worksheet, array, FCS data set, layer or obsm entry.", metavar="NAME")
    ] = None
    delimiter: Annotated[
        str | None, flag("A character, tab or whitespace. [default: found]", metavar="MARK")
    ] = None
    decimal: Annotated[
        str | None, flag("The decimal mark, . or , [default: found]", metavar="MARK")
    ] = None
    encoding: Annotated[str | None, flag("The text encoding. [default: found]", metavar="NAME")] = (
        None
    )
    header: Annotated[
        int | None, flag("The header's line, or 0 for none. [default: found]", metavar="LINE")
    ] = None
    names: Annotated[
        str | None, flag("Every column's name, in place of the header.", metavar="A,B,C")
    ] = None
    row_names: Annotated[
        bool, flag("The first field has no name in the header, as in R.", "--row-names")
    ] = False
    errors: Annotated[
        Repeated,
        flag(
            "Each row is a Gaussian, with this column's standard deviation in that one.",
            metavar="VALUE=ERROR",
        ),
    ] = None
    gaussians: Annotated[
        str | None, flag("Fit a full, diagonal or spherical Gaussian to each bag.", metavar="FORM")
    ] = None
    thin: Annotated[
        int | None, flag("Keep at most this many random points of each bag.", metavar="N")
    ] = None
    # No flag of this group: it is the command's --seed, if it has one.
    seed: int = field(default=0, compare=False)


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
            "What to learn, such as classification, regression, ranking or anomaly. "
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
