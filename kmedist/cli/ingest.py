from kmedist.cli.describing import describe
from kmedist.cli.inputs import open_data
from kmedist.cli.options import Data, OutputStore, Overwrite, Reading
from kmedist.cli.running import Result


def ingest(data: Data, output: OutputStore, reading: Reading, overwrite: Overwrite = False) -> Result:
    """Group a table's rows into bags, and store them."""
    bags = open_data(data, reading)
    bags.save(output, overwrite=overwrite)
    return describe(bags, output)
