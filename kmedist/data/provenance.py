"""Which files and stores a job's arguments come from, so that it never writes over them."""

import dask.array as da

from kmedist.store.arrays import stores_read_by


def inputs_of(*arguments: object) -> tuple[str, ...]:
    """The paths behind data, results, loaded models and Dask arrays. Anything else has none."""
    paths: list[str] = []
    for argument in arguments:
        if isinstance(argument, da.Array):
            paths += stores_read_by(argument)
        else:
            paths += getattr(argument, "input_paths", ())
    return tuple(dict.fromkeys(paths))
