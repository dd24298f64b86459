"""Learning from distributions: kernel mean embeddings and support measure machines."""

import lazy_loader

__version__ = "0.3.0"

# Names are imported on first use, so that `kmedist --help` and the workers start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
