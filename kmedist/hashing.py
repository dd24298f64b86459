"""Fingerprints that are the same in every process and on every machine.

A value is described in JSON, and the text is hashed. Stores hold the fingerprints of JSON values
and of arrays of numbers or text, so those descriptions never change. Anything else is described
by its type and its whole content. ``dask.tokenize`` does not serve for that: it refuses some
functions, and tells equal frames apart by their layout in memory.
"""

import copyreg
import datetime
import hashlib
import json
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, Protocol, runtime_checkable

import numpy as np

# The key that marks the description of something that is no JSON value.
_TAG = "\0kind"
_SCALARS = (str, int, float, bool, type(None))
_SET_ASIDE = {_TAG: "set aside"}
_SLICE_ROWS = 2**16


class LongArray:
    """The base of arrays that are not in memory, and have the fingerprint of their values."""

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError


@runtime_checkable
class _DaskCollection(Protocol):
    def __dask_graph__(self) -> object: ...


@runtime_checkable
class _Wrapper(Protocol):
    """A function's wrapper, such as ``functools.cache`` makes."""

    __wrapped__: object


@runtime_checkable
class _Compiled(Protocol):
    """A function that Numba compiles."""

    py_func: object


class UnidentifiableError(TypeError):
    """A value has no content that can be read. Whoever took it from a user says which it was."""


def fingerprint(*parts: object) -> str:
    """Hash values, nested in any way, to 32 hex digits. One with unreadable content is refused."""
    digest = hashlib.sha256()
    try:
        for text in _texts(_Describer().describe(parts)):
            digest.update(text.encode())
    except RecursionError:
        raise _refusal("A value that is nested so deeply") from None
    return digest.hexdigest()[:32]


def as_stored_labels(labels: np.ndarray | None) -> np.ndarray | list[object] | None:
    """Put labels in the form that stores' fingerprints hold: dates and the like as text."""
    if labels is None or labels.dtype.kind in "biuf":
        return labels
    values = [label.item() if isinstance(label, np.generic) else label for label in labels.tolist()]
    return [value if isinstance(value, (*_SCALARS, tuple)) else str(value) for value in values]


def _texts(description: object) -> Iterator[str]:
    """Yield a description's JSON in parts. A long array is described a slice at a time."""
    arrays: list[LongArray | np.ndarray] = []

    def set_aside(array: LongArray | np.ndarray) -> dict[str, str]:
        arrays.append(array)
        return _SET_ASIDE

    text = json.dumps(description, sort_keys=True, default=set_aside)
    first, *rests = text.split(json.dumps(_SET_ASIDE))
    yield first
    for array, rest in zip(arrays, rests, strict=True):
        for start in range(0, len(array), _SLICE_ROWS):
            values = np.asarray(array[start : start + _SLICE_ROWS]).tolist()
            yield ", " if start else "["
            yield _as_text(_Describer().describe(values))[1:-1]
        yield "]" + rest


def _as_text(description: object) -> str:
    return "".join(_texts(description))


def _refusal(subject: str) -> UnidentifiableError:
    return UnidentifiableError(
        f"{subject} cannot be identified by its content, so results made with it could be "
        "mistaken for others. Use numbers, text, NumPy arrays, functions, or objects made of those."
    )


class _Describer:
    """Turns a value into JSON values. It tracks what it is within, as some contain themselves."""

    def __init__(self) -> None:
        self._enclosing: list[int] = []

    def describe(self, value: object) -> object:
        if isinstance(value, _SCALARS):
            return value
        if id(value) in self._enclosing:
            return self._tagged("cycle", self._enclosing[::-1].index(id(value)))
        self._enclosing.append(id(value))
        description = self._compound(value)
        self._enclosing.pop()
        return description

    def _tagged(self, kind: str, *content: object) -> object:
        return {_TAG: kind, "content": [self.describe(part) for part in content]}

    def _unordered(self, kind: str, members: Iterable[object]) -> object:
        return {
            _TAG: kind,
            "content": sorted(_as_text(self.describe(member)) for member in members),
        }

    def _compound(self, value: object) -> object:
        """Describe anything but a scalar, in the way that suits its type."""
        if isinstance(value, list | tuple):
            # Lists of ids can be long.
            if set(map(type, value)).issubset(_SCALARS):
                return value
            return [self.describe(member) for member in value]
        if isinstance(value, dict | types.MappingProxyType):
            return self._mapping(value)
        if isinstance(value, set | frozenset):
            return self._unordered("set", value)
        if _is_long_text(value):
            return value
        if isinstance(value, LongArray):
            return self._array(np.asarray(value))
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, bytes | bytearray):
            return self._tagged("bytes", hashlib.sha256(value).hexdigest())
        if isinstance(value, complex):
            return self._tagged("complex", value.real, value.imag)
        if isinstance(value, datetime.datetime):
            return self._tagged("time", value.isoformat(), str(value.tzinfo))
        if isinstance(value, types.ModuleType):
            return self._tagged("module", value.__name__)
        if isinstance(value, types.CodeType):
            return self._tagged(
                "code", value.co_code, value.co_consts, value.co_names, value.co_varnames
            )
        path = _import_path(value)
        if path is not None:
            return self._tagged("import", *path)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        table = self._table(value)
        return self._object(value) if table is None else table

    def _mapping(self, mapping: Mapping[object, object]) -> object:
        if _TAG not in mapping and all(isinstance(key, str) for key in mapping):
            return {key: self.describe(member) for key, member in mapping.items()}
        # JSON would take the key 1 for "1".
        return self._unordered("mapping", mapping.items())

    def _array(self, array: np.ndarray | np.generic) -> object:
        """Describe an array of numbers by a hash of its bytes, and any other by its values."""
        if isinstance(array, np.ma.MaskedArray):
            return self._tagged("masked", np.ma.getmaskarray(array), array.compressed())
        if array.dtype.kind in "mM":
            return self._tagged("times", array.dtype.str, array.astype(np.int64))
        if array.dtype.names:
            return self._tagged(
                "records", [(name, np.asarray(array)[name]) for name in array.dtype.names]
            )
        if array.dtype.char in "gG":
            # Their bytes include padding, and no Python number holds them.
            return self._tagged("long", array.astype(str))
        if isinstance(array, np.generic) or array.dtype.kind not in "biuf":
            return self.describe(array.tolist())
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return [array.dtype.str, array.shape, hashlib.sha256(content.data).hexdigest()]

    def _function(self, function: types.FunctionType) -> object:
        """Describe a lambda or a script's function by its code and every value that it can see."""
        names = set(_names_in(function.__code__)) & function.__globals__.keys()
        seen = {name: function.__globals__[name] for name in names} | _captured(function)
        defaults = (function.__defaults__, function.__kwdefaults__)
        return self._tagged("function", function.__code__, defaults, seen, vars(function))

    def _class(self, kind: type) -> object:
        """Describe a class whose name another may share by its methods and constants too."""
        members: dict[str, object] = {}
        for name, member in vars(kind).items():
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            elif isinstance(member, property):
                member = member.fget
            if name.startswith(("__", "_abc_")) and name != "__call__":
                continue
            if isinstance(member, types.FunctionType):
                captured = {
                    key: value for key, value in _captured(member).items() if _is_setting(value)
                }
                members[name] = (member.__code__, member.__defaults__, captured)
            elif _is_setting(member):
                members[name] = member
        return self._tagged("class", kind.__module__, kind.__qualname__, kind.__bases__, members)

    def _table(self, value: object) -> object:
        """Describe a pandas or SciPy container by its values, not its layout. Else give None."""
        import pandas as pd
        from scipy import sparse

        if isinstance(value, pd.DataFrame):
            return self._tagged(
                "frame", value.index, value.columns, [column.array for _, column in value.items()]
            )
        if isinstance(value, pd.Series):
            return self._tagged("series", value.name, value.index, value.array)
        if isinstance(value, pd.Index):
            return self._tagged("index", list(value.names), str(value.dtype), value.to_numpy())
        if isinstance(value, pd.Categorical):
            return self._tagged("categorical", value.categories, value.ordered, value.codes)
        if isinstance(value, pd.api.extensions.ExtensionArray):
            return self._tagged("column", str(value.dtype), np.asarray(value, object))
        if isinstance(value, sparse.sparray | sparse.spmatrix):
            entries = sparse.coo_array(value, copy=True)
            entries.sum_duplicates()
            entries.eliminate_zeros()
            return self._tagged(
                "sparse", entries.shape, np.array(entries.coords, np.int64), entries.data
            )
        return None

    def _object(self, value: object) -> object:
        """Describe an object by what pickle would rebuild it from.

        A pickle's own bytes differ between equal objects.
        """
        kind = type(value)
        subject = f"A value of type {kind.__qualname__}"
        # A lazy collection's graph can stay the same when the files that it reads change.
        if kind is object or isinstance(value, _DaskCollection):
            raise _refusal(subject)
        reducer = copyreg.dispatch_table.get(kind)
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise _refusal(subject) from error
        if isinstance(reduced, str):
            if isinstance(value, _Wrapper):
                return self._tagged("wrapper", kind, value.__wrapped__)
            return self._tagged("global", kind, _module_name(value), reduced)
        if isinstance(value, _Compiled):
            # Numba's reduced holds a random id.
            return self._tagged("compiled", value.py_func)
        return self._tagged(
            "object", *(list(part) if isinstance(part, Iterator) else part for part in reduced)
        )


def _is_long_text(value: Any) -> bool:
    is_array = isinstance(value, LongArray) or type(value) is np.ndarray
    return is_array and value.dtype == object and value.ndim > 0 and len(value) > _SLICE_ROWS


def _module_name(value: Any) -> str | None:
    """Name the module that defines a value. Some built-in callables have none."""
    try:
        return value.__module__
    except AttributeError:
        return None


def _import_path(value: Any) -> tuple[str, str] | None:
    """Give the module and name that lead to a function or class in any process, or None."""
    try:
        path = (value.__module__, value.__qualname__)
        target = attrgetter(value.__qualname__)(sys.modules[value.__module__])
    except (AttributeError, KeyError, TypeError):
        return None
    return path if target is value and value.__module__ != "__main__" else None


def _is_setting(value: object) -> bool:
    """Tell whether a value that a class sees defines it. Others may be logs or caches."""
    constants = (*_SCALARS, tuple, frozenset, np.ndarray, np.generic)
    return isinstance(value, constants) or callable(value)


def _captured(function: types.FunctionType) -> dict[str, object]:
    """Collect the variables that a function takes from the functions around it."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable that is not assigned yet has no contents.
        with suppress(ValueError):
            captured[name] = cell.cell_contents
    return captured


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
