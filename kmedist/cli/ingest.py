from kmedist.cli.command import Result
from kmedist.cli.descriptions import describe
from kmedist.cli.inputs import load_appended_to, open_data
from kmedist.cli.options import Append, Data, OutputStore, Overwrite, Reading


def ingest(
    data: Data,
    output: OutputStore,
    reading: Reading,
    overwrite: Overwrite = False,
    append: Append = False,
) -> Result:
    """Group a table's rows into bags, and store them. Appended files are read as the first were."""
    earlier = load_appended_to(output) if append else None
    bags = open_data(data, reading.following(earlier), earlier)
    bags.save(output, overwrite=overwrite, append=append)
    return describe(load_appended_to(output) if append else bags, output)
