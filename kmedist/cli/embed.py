from typing import Annotated

from kmedist.cli.describing import describe
from kmedist.cli.inputs import load_fitted, open_data
from kmedist.cli.options import Data, Embedding, OutputStore, Overwrite, Reading, flag
from kmedist.cli.running import Result


def embed(
    data: Data,
    output: OutputStore,
    reading: Reading,
    embedding: Embedding,
    like: Annotated[
        str | None, flag("Reuse the kernel and features of these embeddings or this model.", metavar="STORE")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Compute and store each bag's embedding. Run it again to resume."""
    import kmedist as km

    arguments, earlier = embedding.arguments(), like and load_fitted(like)
    bags = open_data(data, reading, earlier)
    return describe(km.embed(bags, **arguments, like=earlier, store=output, overwrite=overwrite), output)
