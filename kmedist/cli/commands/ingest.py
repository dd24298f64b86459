"""`kmedist ingest`: from files to a store of bags."""

from kmedist.cli.inputs import appending_to, load_appended_to, open_data
from kmedist.cli.options import Append, Data, OutputStore, Overwrite, Reading
from kmedist.cli.outputs import Result, describe
from kmedist.errors import OptionError


def ingest(
    data: Data,
    output: OutputStore,
    reading: Reading,
    overwrite: Overwrite = False,
    append: Append = False,
) -> Result:
    """Group a table's rows into bags, and store them. Appended files are read as the first were."""
    from kmedist.data import Distributions

    earlier = load_appended_to(output) if append else None
    bags = open_data(data, appending_to(reading, earlier), earlier)
    if not isinstance(bags, Distributions):
        raise OptionError(f"{data} holds {bags}, which has no rows. Give files, or stored bags.")
    bags.save(output, overwrite=overwrite, append=append)
    joined = load_appended_to(output) if append else None
    return describe(bags if joined is None else joined, output)
