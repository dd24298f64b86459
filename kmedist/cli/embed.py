from kmedist.cli.describing import describe
from kmedist.cli.inputs import load_fitted, open_data
from kmedist.cli.options import Data, Embedding, Like, OutputStore, Overwrite, Reading
from kmedist.cli.running import Result


def embed(
    data: Data,
    output: OutputStore,
    reading: Reading,
    embedding: Embedding,
    like: Like = None,
    overwrite: Overwrite = False,
) -> Result:
    """Compute and store each bag's embedding. Run it again to resume."""
    import kmedist as km

    arguments, earlier = embedding.arguments(), like and load_fitted(like)
    bags = open_data(data, reading, earlier, output)
    return describe(km.embed(bags, **arguments, like=earlier, store=output, overwrite=overwrite), output)
