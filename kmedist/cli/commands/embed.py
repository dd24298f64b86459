"""`kmedist embed`: from bags to a store of their embeddings."""

from kmedist.cli.inputs import appending_to, load_appended_to, load_like, open_data
from kmedist.cli.kernel_arguments import embedding_arguments
from kmedist.cli.options import Append, Data, Embedding, Like, OutputStore, Overwrite, Reading
from kmedist.cli.outputs import Result, describe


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

    arguments = embedding_arguments(embedding)
    earlier = load_like(like)
    appended_to = load_appended_to(output) if append else None
    precedent = appended_to if earlier is None else earlier
    bags = open_data(data, appending_to(reading, appended_to), precedent)
    embeddings = km.embed(
        bags, **arguments, like=earlier, store=output, overwrite=overwrite, append=append
    )
    return describe(embeddings, output)
