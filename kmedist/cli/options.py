"""Groups of flags that several commands share."""

import logging
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Argument, Option

from kmedist.errors import OptionError

_KERNELS = "rbf, laplacian, laplacian_l1, matern, linear or polynomial, with any parameters as in matern:nu=2.5"


def flag(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar)


def column(text: str) -> Any:
    return flag(text, metavar="COLUMN")


def columns_flag(text: str) -> Any:
    return flag(text, metavar="A,B,C*")


Listed = list[str] | None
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
Other = Annotated[str | None, Argument(help="A second collection, read in the same way.")]
Positive = Annotated[
    str | None, flag("Of two classes, the one that high scores point to.", metavar="CLASS")
]


@dataclass(frozen=True)
class Reading:
    bag: Annotated[
        str | None, column("The column that says which bag a row is in. [default: a file is a bag]")
    ] = None
    label: Annotated[
        str | None,
        column("The column of labels, in the data or the label table; or A,B for several."),
    ] = None
    label_table: Annotated[str | None, flag("A table with a row for each bag.", metavar="FILE")] = (
        None
    )
    label_key: Annotated[
        str | None, column("The field to look up in the label table, or its column of ids.")
    ] = None
    group: Annotated[
        str | None, column("Bags with the same value stay together in every split.")
    ] = None
    weight: Annotated[str | None, column("The column of points' weights within their bag.")] = None
    bag_weight: Annotated[str | None, column("The column of whole bags' weights.")] = None
    name_pattern: Annotated[
        str | None, flag("Fields in file names: '{person}_{visit}'.", metavar="PATTERN")
    ] = None
    columns: Annotated[Listed, columns_flag("The measurements. [default: all other columns]")] = (
        None
    )
    exclude: Annotated[Listed, columns_flag("Columns to leave out.")] = None
    keep: Annotated[Listed, columns_flag("Columns to carry along, which are no measurements.")] = (
        None
    )
    categorical: Annotated[
        Listed, columns_flag("Columns to one-hot encode, even if they hold numbers.")
    ] = None
    missing: Annotated[
        str | None, flag("refuse, drop or impute. [default: refuse]", metavar="POLICY")
    ] = None
    na_values: Annotated[
        str | None, flag("Further spellings of a missing value.", metavar="A,B")
    ] = None
    transform: Annotated[Listed, flag("log1p or arcsinh:COFACTOR.", metavar="[COLUMNS=]NAME")] = (
        None
    )
    entry: Annotated[
        str | None, flag("The worksheet, array, layer or obsm entry to read.", metavar="NAME")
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
        list[str] | None,
        flag(
            "Each row is a Gaussian, with this column's standard deviation in that one.",
            metavar="VALUE=ERROR",
        ),
    ] = None
    gaussians: Annotated[
        str | None, flag("Fit a full, diagonal or spherical Gaussian to each bag.", metavar="FORM")
    ] = None

    def labelled_as(self, model: Any) -> "Reading":
        return self._with(
            model.recipe_, "label", *["label_key", "name_pattern"] * bool(self.label_table)
        )

    def following(self, earlier: Any) -> "Reading":
        """Bags that join earlier ones need the same labels and other columns, so those flags need not be repeated."""
        names = (
            "label",
            "group",
            "bag_weight",
            "keep",
            "name_pattern",
            *["label_key"] * bool(self.label_table),
        )
        return self._with(getattr(earlier, "recipe", None), *names)

    def _with(self, recipe: dict[str, Any] | None, *names: str) -> "Reading":
        changes: dict[str, Any] = {
            name: getattr(self, name) or (recipe or {}).get(name) for name in names
        }
        return replace(self, **changes)


@dataclass(frozen=True)
class Comparing:
    kernel: Annotated[str, flag(f"The kernel between points: {_KERNELS}.", metavar="NAME")] = "auto"
    lengthscale: Annotated[
        str, flag("auto, one number, or one for each column.", metavar="L[,L...]")
    ] = "auto"
    dtype: Annotated[str, flag("float32 or float64.", metavar="TYPE")] = "float32"
    seed: Annotated[int, flag("The seed of every random choice.", metavar="N")] = 0

    def chosen_kernel(self) -> Any:
        from kmedist.kernels import as_kernel

        kernel = parse_kernel(self.kernel)
        if self.lengthscale == "auto":
            return kernel
        lengths = [number("--lengthscale", each) for each in self.lengthscale.split(",")]
        return as_kernel(kernel).with_params(
            lengthscale=lengths if len(lengths) > 1 else lengths[0]
        )


@dataclass(frozen=True)
class Embedding(Comparing):
    features: Annotated[str | None, flag("auto, random, nystrom or exact.", metavar="NAME")] = None
    n_components: Annotated[int | None, flag("How many features. [default: 1024]", metavar="N")] = (
        None
    )

    def arguments(self, default_features: str = "auto") -> dict[str, Any]:
        """The library's keyword arguments."""
        from kmedist.features import as_feature_map

        name = self.features or default_features
        features: Any = None if name.lower() in ("exact", "none") else name
        if self.n_components is not None:
            if (features := as_feature_map(features or "auto")) is None:
                raise OptionError("--n-components needs --features random or --features nystrom.")
            features = features.with_params(n_components=self.n_components)
        return {
            "kernel": self.chosen_kernel(),
            "features": features,
            "dtype": self.dtype,
            "random_state": self.seed,
        }

    def gram_arguments(self, *earlier: Any) -> dict[str, Any]:
        """Exact by default; but there the library would take on a feature map that ``earlier`` results carry."""
        arguments = self.arguments(default_features="exact")
        carried = any(
            getattr(each, "features", None) or getattr(each, "features_", None) for each in earlier
        )
        if self.features and arguments["features"] is None and carried:
            raise OptionError(
                "--features exact conflicts with the feature map of the embeddings or of --like."
            )
        return arguments


@dataclass(frozen=True)
class Modelling(Embedding):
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
            "classification, regression, ranking or anomaly. [default: from the label]",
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
        flag("hinge, squared_hinge or logistic; ridge or epsilon_insensitive.", metavar="NAME"),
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

    def estimator(self, task: str, carried: dict[str, Any] | None = None) -> Any:
        """``carried`` are parameters that the data brings, for whatever no flag sets."""
        from kmedist import SMMSearchCV
        from kmedist.models.parameters import estimator_for

        kind, weights = estimator_for(task), self.class_weight
        if weights not in (None, "balanced"):
            pairs = (each.rpartition("=") for each in str(weights).split(","))
            weights = {name.strip(): number("--class-weight", value) for name, _, value in pairs}  # type: ignore[assignment]
        asked = {"C": None if self.c == "auto" else number("-C", self.c), "class_weight": weights}
        asked |= {
            name: getattr(self, name)
            for name in ("solver", "tol", "loss", "epsilon", "nu", "contamination")
        }
        asked = {name: value for name, value in asked.items() if value not in (None, "auto")}
        for name in asked.keys() - kind().get_params().keys():
            raise OptionError(
                f"--{name.replace('_', '-')} does not apply to {task}. Leave it out, or change --task."
            )
        asked |= {name: value for name, value in self.arguments().items() if value != "auto"}
        asked |= {} if self.level2 is None else {"level2": parse_level2(self.level2)}
        model = kind(**(carried or {}) | asked, max_iter=self.max_iter)
        return SMMSearchCV(model, random_state=self.seed) if self.tune else model


@dataclass(frozen=True)
class Running:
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

    @property
    def wants_cluster(self) -> bool:
        import dask

        given = (
            self.scheduler,
            self.workers,
            self.memory,
            self.tls_ca_file,
            self.tls_cert,
            self.tls_key,
        )
        return any(each is not None for each in given) or bool(
            dask.config.get("scheduler-address", None)
        )

    def connected(self) -> Any:
        from distributed import Security

        from kmedist import connect

        # Dask logs tracebacks when it loses its scheduler, which the command's own message covers.
        for name in ("distributed", "distributed.client", "tornado.application", "asyncio"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        files = {
            "tls_ca_file": self.tls_ca_file,
            "tls_client_cert": self.tls_cert,
            "tls_client_key": self.tls_key,
        }
        files = {name: path for name, path in files.items() if path is not None}
        security = Security(require_encryption=True, **files) if files else None
        return connect(self.scheduler, workers=self.workers, memory=self.memory, security=security)


def parse_kernel(text: str) -> Any:
    """A name, or a name with parameters such as ``polynomial:degree=3,offset=0``."""
    from kmedist.kernels import as_kernel

    name, _, listed = text.partition(":")
    if not listed:
        return name
    values = {
        key.strip(): number(key, value)
        for key, _, value in (each.partition("=") for each in listed.split(","))
    }
    return as_kernel(name).with_params(
        **{key: int(value) if value.is_integer() else value for key, value in values.items()}
    )


def parse_level2(text: str) -> Any:
    return None if text.lower() == "none" else parse_kernel(text)


def number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise OptionError(f"{name} takes a number, not {text!r}.") from None
