"""Zarr folders, whose arrays are read as those of any other container are."""

from kmedist.read.formats.arrays import open_arrays
from kmedist.read.formats.base import FileFormat

FORMAT = FileFormat(
    name="zarr",
    extensions=("zarr",),
    recognises=lambda probe: probe.file.is_folder,
    open=open_arrays,
    options=("entry",),
)
