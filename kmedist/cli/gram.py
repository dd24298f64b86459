from typing import Annotated

from kmedist.cli.command import Result
from kmedist.cli.descriptions import describe
from kmedist.cli.inputs import open_both
from kmedist.cli.options import (
    Data,
    Embedding,
    Like,
    Other,
    OutputStore,
    Overwrite,
    Reading,
    flag,
    number,
    parse_level2,
)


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

    earlier, factors = (
        like and km.load(like),
        scales and [number("--scales", each) for each in scales.split(",")],
    )
    both = open_both(data, other, reading, earlier)
    made = km.gram(
        *both,
        **embedding.gram_arguments(earlier, *both),
        level2=level2 and (parse_level2(level2) or "linear"),
        like=earlier,
        normalize=normalize,
        unbiased=unbiased,
        trace=trace,
        scales=factors or None,
        store=output,
        overwrite=overwrite,
    )
    if not factors:
        return describe(made, output)
    described = [describe(each, str(each.location)) for each in made]
    return Result(
        {"grams": [each.fields for each in described]}, "\n\n".join(each.text for each in described)
    )
