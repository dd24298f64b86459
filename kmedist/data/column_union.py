# SHIM
from kmedist.data.conform import lacks_categories, united

__all__ = ["lacks_categories", "united"]
