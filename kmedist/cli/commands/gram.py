"""`kmedist gram`: from bags to a store of the kernel between them."""

from typing import Annotated

from kmedist.cli.inputs import load_like, open_both
from kmedist.cli.kernel_arguments import gram_arguments
from kmedist.cli.options import Data, Embedding, Like, Other, OutputStore, Overwrite, Reading, flag
from kmedist.cli.outputs import Result, describe
from kmedist.cli.parsing import parse_level2, parse_numbers


def gram(
    data: Data,
    output: OutputStore,
    reading: Reading,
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

    earlier = load_like(like)
    factors = parse_numbers("--scales", scales) if scales else None
    first, second = open_both(data, other, reading, earlier)
    arguments = gram_arguments(embedding, earlier, first, second)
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
