"""Chunks of floats, which are their values and then a CRC32C.

They are encoded here, since Zarr's own pipeline takes several times as long.
"""

from typing import Any

import google_crc32c
import numpy as np

_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_TYPES = {"float32": "<f4", "float64": "<f8"}
_CHECKSUM_BYTES = 4


def raw_type(metadata: dict[str, Any]) -> str | None:
    """The NumPy type of an array's raw chunks, or None if it is stored in any other way."""
    if metadata["codecs"] != _CODECS:
        return None
    return _TYPES.get(str(metadata["data_type"]))


def encoded(values: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """A chunk's bytes. One at the array's edge is padded to the full ``shape``."""
    content = np.empty(np.prod(shape) * np.dtype(dtype).itemsize + _CHECKSUM_BYTES, np.uint8)
    body = content[:-_CHECKSUM_BYTES]
    chunk = body.view(dtype).reshape(shape)
    if values.shape != shape:
        chunk[:] = np.nan
    chunk[tuple(map(slice, values.shape))] = values
    content[-_CHECKSUM_BYTES:].view("<u4")[0] = google_crc32c.value(body)
    return content


def decoded(content: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """The values in a chunk's bytes. A wrong size or checksum is a ValueError."""
    body = content[:-_CHECKSUM_BYTES]
    checksum = int.from_bytes(content[-_CHECKSUM_BYTES:].tobytes(), "little")
    if google_crc32c.value(body) != checksum:
        raise ValueError("the checksum differs")
    return body.view(dtype).reshape(shape)
