from kmedist.cli.command import Result
from kmedist.cli.descriptions import describe
from kmedist.cli.inputs import load_appended_to, open_data
from kmedist.cli.options import Append, Data, Embedding, Like, OutputStore, Overwrite, Reading


def embed(
    data: Data,
    output: OutputStore,
    reading: Reading,
    embedding: Embedding,
    like: Like = None,
    overwrite: Overwrite = False,
    append: Append = False,
) -> Result:
    """Compute and store each bag's embedding. Run it again to resume."""
    import kmedist as km

    arguments, earlier = embedding.arguments(), like and km.load(like)
    begun = load_appended_to(output) if append else None
    bags = open_data(data, reading.following(begun), earlier or begun)
    return describe(
        km.embed(bags, **arguments, like=earlier, store=output, overwrite=overwrite, append=append),
        output,
    )
