"""Letting a command whose output is a single file go on from where it was killed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kmedist.errors import DataError, OptionError


@contextmanager
def resuming(output: str | None, describe_job: Callable[[], object]) -> Iterator[None]:
    """Keep checkpoints in a hidden folder beside the output, for as long as they can be of use.

    ``describe_job`` gives all that the result depends on. Without an output, nothing is kept.
    """
    from kmedist import __version__
    from kmedist.compute.dry_run import is_dry_run
    from kmedist.hashing import fingerprint
    from kmedist.store.checkpoints import checkpointing_in
    from kmedist.store.disk import Access, make_folder
    from kmedist.store.location import Location, storage_errors
    from kmedist.store.output_files import hidden_beside

    if output is None or is_dry_run():
        yield
        return
    target = Location.from_path(output)
    folder = hidden_beside(target, "unfinished")
    # The checkpoints hold the output's numbers, so they are as private as it is.
    if target.is_local and (access := Access.from_path(target.url)):
        with storage_errors(folder):
            make_folder(folder.url, access.for_folder())
    job = fingerprint((__version__, describe_job()))
    try:
        with checkpointing_in(folder / job):
            yield
    except (DataError, OptionError):
        # Bad input would fail again. The work of any other job stays.
        (folder / job).remove()
        folder.remove_if_empty()
        raise
    folder.remove()
