"""`kmedist info`: what a store holds."""

from typing import Annotated

from typer import Argument

from kmedist.cli.options import flag
from kmedist.cli.outputs import Result, describe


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
