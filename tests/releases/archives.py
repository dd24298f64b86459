"""What each release promised, frozen as it was released.

An archive is made once, from the release's commit, and never again:

    git archive --format=zip -9 -o tests/releases/VERSION.zip COMMIT README.md ':(glob)docs/*.md' \\
        pipelines tests/pipelines tests/reference.py tests/surface.txt
"""

from pathlib import Path
from zipfile import ZipFile

HERE = Path(__file__).parent
RELEASES = {"0.1.0": "8a18cc34285b411dd483b3a53547104d587bc3fe"}
SHA256 = {
    HERE / "0.1.0.zip": "dc0350c803a4da70676124f31258bbf0aad3064b3c657b19fccf3eb0c4019c1a",
    HERE.parent
    / "store"
    / "format-1.zip": "361060c68e8abf7a92efe4f08b3383a28696e60eeddf593d2bf2c9cc2c0de1f2",
}


def open_release(version):
    return ZipFile(HERE / f"{version}.zip")


def released_texts(version, suffix):
    """The text of each file of a release whose name ends so, by name."""
    with open_release(version) as archive:
        return {
            name: archive.read(name).decode()
            for name in archive.namelist()
            if name.endswith(suffix)
        }
