from kmedist.cli.describing import describe
from kmedist.cli.inputs import open_data
from kmedist.cli.options import Data, Modelling, OutputStore, Overwrite, Reading
from kmedist.cli.running import Result


def fit(
    data: Data, output: OutputStore, reading: Reading, modelling: Modelling, overwrite: Overwrite = False
) -> Result:
    """Fit a support measure machine to labelled bags or embeddings, and store it."""
    model = modelling.estimator()
    return describe(model.fit_into(output, open_data(data, reading, output=output), overwrite), output)
