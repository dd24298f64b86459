"""Photographs as descriptors of their patches, in the manner of dense SIFT."""

import io
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy.ndimage import gaussian_filter

import kmedist as km

CELL = 4
CELLS = 4
DIRECTIONS = 8
# Copies that were compressed or cropped anew correlate above this, and different photographs below.
ALIKE = 0.95


def grey(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file)).convert("L")


def read(folder: Path) -> tuple[list[bytes], np.ndarray]:
    """The distinct images below a folder, and the name of each one's own folder, in lower case."""
    paths = [
        each for each in folder.rglob("[!.]*") if each.suffix.lower() in (".jpg", ".jpeg", ".png")
    ]
    # The order does not depend on whether the classes lie under train/ and test/.
    paths.sort(key=lambda path: (path.parent.name.lower(), path.name, path))
    if len({path.parent.name.lower() for path in paths}) < 2:
        raise km.KmedistError(
            f"{folder} should hold a folder of images for each class. "
            "See --help for where to get them."
        )
    files = []
    thumbnails = []
    for path in paths:
        files.append(path.read_bytes())
        try:
            image = grey(files[-1])
        except OSError as error:
            raise km.KmedistError(f"Cannot read {path} as an image.") from error
        if min(image.size) < CELL * CELLS:
            raise km.KmedistError(f"{path} is smaller than one patch of {CELL * CELLS} pixels.")
        thumbnails.append(np.asarray(image.resize((16, 16), Image.Resampling.BOX)).ravel())
    # One of each set of copies stays, so that no split can test on an image that it trains on.
    kept = np.flatnonzero(~np.tril(np.corrcoef(thumbnails) > ALIKE, -1).any(axis=1))
    print(f"Left out {len(paths) - len(kept)} of {len(paths)} images, which repeat others")
    return [files[i] for i in kept], np.array([paths[i].parent.name.lower() for i in kept])


def describe(file: bytes) -> np.ndarray:
    """A row for each 16-pixel patch, 8 pixels apart: its gradients by direction in 4 × 4 cells, as
    128 bytes.
    """
    dy, dx = np.gradient(gaussian_filter(np.asarray(grey(file), np.float32), 1))
    place = np.arctan2(dy, dx)[..., None] * (DIRECTIONS / (2 * np.pi)) - np.arange(
        DIRECTIONS, dtype=np.float32
    )
    # Each gradient is shared between the two nearest directions.
    shares = np.maximum(1 - np.abs(place - DIRECTIONS * np.rint(place / DIRECTIONS)), 0)
    pooled = gaussian_filter(shares * np.hypot(dy, dx)[..., None], (CELL / 2, CELL / 2, 0))
    cells = pooled[CELL // 2 :: CELL, CELL // 2 :: CELL]
    rows = sliding_window_view(cells, (CELLS, CELLS), (0, 1))[::2, ::2].reshape(
        -1, DIRECTIONS * CELLS**2
    )
    rows = _unit(np.minimum(_unit(rows), 0.2))
    return np.minimum(np.rint(512 * rows), 255).astype(np.uint8)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
