"""Telling a passing fault of storage, which is worth retrying, from a lasting one."""

import errno
import io
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, Protocol, runtime_checkable

from kmedist.errors import KmedistError, StorageError


class Fault(Enum):
    """Why storage failed: for the moment, for want of the file, or by refusing the request."""

    PASSING = auto()
    MISSING = auto()
    REFUSED = auto()


# The ways in which the exceptions of HTTP and object store clients carry a failed response.


@runtime_checkable
class _HasResponse(Protocol):
    response: Any


@runtime_checkable
class _HasStatus(Protocol):
    status: object


@runtime_checkable
class _HasStatusCode(Protocol):
    status_code: object


@runtime_checkable
class _HasCode(Protocol):
    code: object


def _errnos(names: str) -> frozenset[int]:
    """Look up the error numbers of those names that this platform has."""
    return frozenset(number for name, number in vars(errno).items() if name in names.split())


_PASSING_ERRNOS = _errnos(
    "EIO ESTALE EBUSY EAGAIN EINTR ETIMEDOUT ETIME EREMOTEIO ECOMM ENOLINK ENOLCK ENXIO ENODEV "
    "ENOSPC EDQUOT EFBIG EMFILE ENFILE ENOMEM ENOBUFS EPIPE ENOTCONN ESHUTDOWN "
    "ENETDOWN ENETUNREACH ENETRESET EHOSTDOWN EHOSTUNREACH "
    "ECONNRESET ECONNABORTED ECONNREFUSED EADDRNOTAVAIL"
)
_REFUSED_ERRNOS = _errnos("EINVAL EROFS ENAMETOOLONG ELOOP ENOSYS ENOTSUP ESPIPE")
_REFUSALS = (
    PermissionError,
    NotADirectoryError,
    IsADirectoryError,
    FileExistsError,
    io.UnsupportedOperation,
    ssl.SSLCertVerificationError,
)
_NETWORK_FAILURES = (ConnectionError, TimeoutError, socket.gaierror, ssl.SSLError)

# Object stores' clients have their own exceptions. They are known by name: none need be installed.
_CLIENTS = (
    "s3fs.",
    "botocore.",
    "aiobotocore.",
    "gcsfs.",
    "google.api_core.",
    "google.auth.",
    "google.cloud.",
    "adlfs.",
    "azure.",
    "aiohttp.",
    "requests.",
    "urllib3.",
    "urllib.error.",
    "http.client.",
    "httpx.",
)
_NAMES_OF_REFUSALS = (
    "Credential",
    "Authentication",
    "RefreshError",
    "Validation",
    "InvalidURL",
    "NoRegion",
    "Profile",
)
# Request timeout, conflict with another request, changed while it was read, too many requests.
_PASSING_STATUSES = (408, 409, 412, 429)
_NOT_IMPLEMENTED = 501
# S3 sends these with status 400.
_PASSING_S3_CODES = (
    "RequestTimeout",
    "Throttling",
    "ThrottlingException",
    "IncompleteBody",
    "BadDigest",
)


def classify(error: BaseException, earlier: BaseException | None = None) -> Fault | None:
    """Find the kind of storage fault behind an exception, however it was wrapped, or None.

    ``earlier`` is the exception that was being handled when the work began, and so is no cause.
    """
    verdict = None
    seen = set()
    link: BaseException | None = error
    while link is not None and link is not earlier and id(link) not in seen:
        seen.add(id(link))
        # The innermost cause knows best: over HTTP, fsspec reports a 503 as a missing file.
        link_verdict = _classify_alone(link)
        if link_verdict is not None:
            verdict = link_verdict
        if verdict is Fault.REFUSED or isinstance(link, KmedistError):
            break
        if link.__cause__ is not None or verdict is not None or link.__suppress_context__:
            link = link.__cause__
        else:
            link = link.__context__
    return verdict


def is_passing(error: BaseException, earlier: BaseException | None = None) -> bool:
    """Tell whether an exception that storage raised, and no parser, is worth retrying.

    An OSError that says no more counts as passing.
    """
    verdict = classify(error, earlier)
    return verdict is Fault.PASSING or (verdict is None and isinstance(error, OSError))


def reason_for(error: BaseException) -> str:
    """Give an exception's text, with that of its cause, which often has the HTTP status."""
    reason = str(error) or type(error).__name__
    if error.__cause__ is not None and str(error.__cause__) not in reason:
        reason = f"{reason} ({error.__cause__})"
    return reason.removesuffix(".")


def storage_failure(place: object, error: BaseException) -> StorageError:
    """Make the retryable error to raise for a passing fault."""
    return StorageError(
        f"Storage failed at {place}: {reason_for(error)}. "
        "Once that is mended, run the same job again to resume."
    )


@contextmanager
def passing_faults(place: object) -> Iterator[None]:
    """Raise a passing fault as a StorageError, and any other exception as it is."""
    earlier = sys.exception()
    try:
        yield
    except KmedistError:
        raise
    except Exception as error:
        if classify(error, earlier) is Fault.PASSING:
            raise storage_failure(place, error) from error
        raise


def _classify_alone(error: BaseException) -> Fault | None:
    """Find the kind of fault that an exception shows by itself, without its causes."""
    if isinstance(error, KmedistError):
        return Fault.PASSING if isinstance(error, StorageError) else None
    if isinstance(error, FileNotFoundError):
        return Fault.MISSING
    if isinstance(error, _REFUSALS):
        return Fault.REFUSED
    if any(f"{kind.__module__}.".startswith(_CLIENTS) for kind in type(error).__mro__):
        return _classify_client_error(error)
    if isinstance(error, _NETWORK_FAILURES):
        return Fault.PASSING
    if isinstance(error, OSError):
        if error.errno in _PASSING_ERRNOS:
            return Fault.PASSING
        # gcsfs gives a 403 no error number.
        if error.errno in _REFUSED_ERRNOS or str(error).startswith("Forbidden"):
            return Fault.REFUSED
    return None


def _classify_client_error(error: BaseException) -> Fault:
    """Find the kind of fault behind an exception of an object store's or an HTTP client."""
    name = type(error).__name__
    if any(word in name for word in _NAMES_OF_REFUSALS):
        return Fault.REFUSED
    response = error.response if isinstance(error, _HasResponse) else None
    if isinstance(response, dict) and response.get("Error", {}).get("Code") in _PASSING_S3_CODES:
        return Fault.PASSING
    status = _http_status(error)
    if status in (404, 410) or "NotFound" in name:
        return Fault.MISSING
    if status is None or status in _PASSING_STATUSES:
        return Fault.PASSING
    if status >= 500 and status != _NOT_IMPLEMENTED:
        return Fault.PASSING
    return Fault.REFUSED


def _http_status(error: BaseException) -> int | None:
    """Find the status of the failed response that a client's exception carries, if any."""
    response = error.response if isinstance(error, _HasResponse) else None
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    for holder in (error, response):
        for status in _status_fields(holder):
            if isinstance(status, int):
                return status if status >= 300 else None
    return None


def _status_fields(holder: object) -> Iterator[object]:
    if isinstance(holder, _HasStatus):
        yield holder.status
    if isinstance(holder, _HasStatusCode):
        yield holder.status_code
    if isinstance(holder, _HasCode):
        yield holder.code
