"""Fingerprints that are the same in every process, on every machine and in every release."""

import hashlib
import json
from typing import Any

import numpy as np


def fingerprint(*parts: Any) -> str:
    """Hash JSON values and NumPy arrays, nested in any way, to 32 hex digits."""
    text = json.dumps(parts, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        return str(value)
    if value.dtype.kind not in "biuf":
        return value.tolist()
    content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return [value.dtype.str, value.shape, hashlib.sha256(content.data).hexdigest()]
