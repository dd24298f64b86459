"""`kmedist ingest`, `embed` and `gram`, which write stores, and `info`, which describes one."""

from typing import Annotated

from typer import Argument

from kmedist.cli.options import (
    Append,
    Data,
    Embedding,
    Like,
    Other,
    OutputStore,
    Overwrite,
    flag,
    load_like,
    parse_level2,
    parse_numbers,
)
from kmedist.cli.outputs import Result, describe
from kmedist.errors import OptionError
from kmedist.read.options import ReadOptions


def ingest(
    data: Data,
    output: OutputStore,
    reading: ReadOptions,
    overwrite: Overwrite = False,
    append: Append = False,
) -> Result:
    """Group a table's rows into bags, and store them. Appended rows join the bags of their ids."""
    from kmedist.data import Collection, Distributions
    from kmedist.read.open import open_data, open_to_append
    from kmedist.read.stored import load_appended_to

    if append:
        bags = open_to_append(data, reading, output)
    else:
        bags = open_data(data, reading, kind=Collection)
    if not isinstance(bags, Distributions):
        raise OptionError(f"{data} holds {bags}, which has no rows. Give files, or stored bags.")
    bags.save(output, overwrite=overwrite, append=append)
    joined = load_appended_to(output) if append else None
    return describe(bags if joined is None else joined, output)


def embed(
    data: Data,
    output: OutputStore,
    reading: ReadOptions,
    embedding: Embedding,
    like: Like = None,
    overwrite: Overwrite = False,
    append: Append = False,
) -> Result:
    """Compute and store each bag's embedding. Run it again to resume."""
    import kmedist as km
    from kmedist.data import Collection
    from kmedist.read.open import open_data, open_to_append

    arguments = embedding.arguments()
    earlier = load_like(like)
    if append:
        bags = open_to_append(data, reading, output, earlier)
    else:
        bags = open_data(data, reading, earlier, kind=Collection)
    embeddings = km.embed(
        bags, **arguments, like=earlier, store=output, overwrite=overwrite, append=append
    )
    return describe(embeddings, output)


def gram(
    data: Data,
    output: OutputStore,
    reading: ReadOptions,
    embedding: Embedding,
    other: Other = None,
    level2: Annotated[
        str | None, flag("The kernel between bags, spelled as for --kernel.", metavar="NAME")
    ] = None,
    like: Like = None,
    normalize: Annotated[
        bool, flag("Divide by the roots of the self-kernels.", "--normalize")
    ] = False,
    unbiased: Annotated[
        bool, flag("Leave each point's pair with itself out.", "--unbiased")
    ] = False,
    trace: Annotated[
        bool, flag("Add the trace term of Gaussians under the linear kernel.", "--trace")
    ] = False,
    scales: Annotated[
        str | None, flag("Multiples of the lengthscale; put {scale} in -o.", metavar="S,S...")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Store the kernel between all pairs of bags. It is exact unless --features says otherwise."""
    import kmedist as km
    from kmedist.read.open import open_pair

    earlier = load_like(like)
    factors = parse_numbers("--scales", scales) if scales else None
    first, second = open_pair(data, other, reading, earlier)
    arguments = embedding.gram_arguments(earlier, first, second)
    if level2:
        # To the library, None would mean the level 2 of --like.
        arguments["level2"] = parse_level2(level2) or "linear"
    stored = km.gram(
        first,
        second,
        **arguments,
        like=earlier,
        normalize=normalize,
        unbiased=unbiased,
        trace=trace,
        scales=factors,
        store=output,
        overwrite=overwrite,
    )
    if factors is None:
        return describe(stored, output)
    descriptions = [describe(matrix, str(matrix.location)) for matrix in stored]
    fields = {"grams": [description.fields for description in descriptions]}
    return Result(fields, "\n\n".join(description.text for description in descriptions))


def info(
    store: Annotated[str, Argument(help="A store of data or a model.")],
    verify: Annotated[bool, flag("Read every chunk and check its checksum.")] = True,
) -> Result:
    """Describe a store, and check that it is whole."""
    from kmedist.loading import from_generation
    from kmedist.store.generation import open_store

    stored = open_store(store)
    if verify:
        stored.verify()
    return describe(from_generation(stored), store)
