"""Groups of flags that several commands share."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

from kmedist.errors import OptionError


def flag(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar)


def column(text: str) -> Any:
    return flag(text, metavar="COLUMN")


Data = Annotated[str, Argument(help="A CSV or Parquet file with a row for each point, or a store.")]
Overwrite = Annotated[bool, flag("Replace a different result at the output path.", "--overwrite")]
OutputStore = Annotated[str, flag("The Zarr store to write.", "-o", "--output", metavar="STORE")]
OutputTable = Annotated[str | None, flag("Write each bag's prediction here.", "-o", "--output", metavar="CSV|PARQUET")]
Positive = Annotated[str | None, flag("Of two classes, the one that high scores point to.", metavar="CLASS")]


@dataclass(frozen=True)
class Reading:
    bag: Annotated[str | None, column("The column that says which bag a row is in.")] = None
    label: Annotated[str | None, column("The column of labels, in the data or in the label table.")] = None
    label_table: Annotated[str | None, flag("A table with a row for each bag.", metavar="FILE")] = None
    group: Annotated[str | None, column("Bags with the same value stay together in every split.")] = None
    columns: Annotated[str | None, flag("The measurements. [default: all other columns]", metavar="A,B,C")] = None
    weight: Annotated[str | None, column("The column of points' weights within their bag.")] = None
    bag_weight: Annotated[str | None, column("The column of whole bags' weights.")] = None


@dataclass(frozen=True)
class Embedding:
    kernel: Annotated[str, flag("The kernel between points: auto, rbf or linear.", metavar="NAME")] = "auto"
    lengthscale: Annotated[str, flag("auto, one number, or one for each column.", metavar="L[,L...]")] = "auto"
    features: Annotated[str, flag("The feature map: auto, random or nystrom.", metavar="NAME")] = "auto"
    n_components: Annotated[int | None, flag("How many random or Nyström features. [default: 1024]", metavar="N")] = (
        None
    )
    dtype: Annotated[str, flag("float32 or float64.", metavar="TYPE")] = "float32"
    seed: Annotated[int, flag("The seed of every random choice.", metavar="N")] = 0

    def arguments(self) -> dict[str, Any]:
        """The library's keyword arguments."""
        from kmedist.kernels import as_feature_map, as_kernel

        kernel: Any = self.kernel
        features: Any = self.features
        if self.lengthscale != "auto":
            lengths = [number("--lengthscale", each) for each in self.lengthscale.split(",")]
            kernel = as_kernel(kernel).with_params(lengthscale=lengths if len(lengths) > 1 else lengths[0])
        if self.n_components is not None:
            if (features := as_feature_map(features)) is None:
                raise OptionError("--n-components needs --features random or --features nystrom.")
            features = features.with_params(n_components=self.n_components)
        return {"kernel": kernel, "features": features, "dtype": self.dtype, "random_state": self.seed}


@dataclass(frozen=True)
class Modelling(Embedding):
    level2: Annotated[str, flag("The kernel between bags: rbf or linear.", metavar="NAME")] = "rbf"
    c: Annotated[str, flag("The cost of a margin error, or auto.", "-C", "--C", metavar="NUMBER")] = "auto"
    solver: Annotated[str, flag("auto, libsvm or distributed.", metavar="NAME")] = "auto"
    tol: Annotated[float, flag("The relative duality gap to reach.", metavar="NUMBER")] = 1e-4
    max_iter: Annotated[int, flag("The most iterations of the solver.", metavar="N")] = 300

    def estimator(self) -> Any:
        from kmedist import SMMClassifier

        return SMMClassifier(
            **self.arguments(),
            level2=None if self.level2.lower() == "none" else self.level2,
            C=self.c if self.c == "auto" else number("-C", self.c),
            solver=self.solver,
            tol=self.tol,
            max_iter=self.max_iter,
        )


@dataclass(frozen=True)
class Running:
    scheduler: Annotated[str | None, flag("Run on this Dask scheduler.", metavar="ADDRESS")] = None
    workers: Annotated[int | None, flag("Start this many local workers (or wait for them).", metavar="N")] = None
    memory: Annotated[str | None, flag("Each local worker's memory, such as 2GB.", metavar="SIZE")] = None
    json: Annotated[bool, flag("Print the result, warnings and errors as JSON.", "--json")] = False

    @property
    def wants_cluster(self) -> bool:
        return (self.scheduler, self.workers, self.memory) != (None, None, None)


def number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise OptionError(f"{name} takes 'auto' or a number, not {text!r}.") from None
