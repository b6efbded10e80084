"""Recognises a service's request to slow down, in the exception of any common HTTP client."""

import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

TOO_MANY_REQUESTS = 429


def seconds_to_wait(error: BaseException | None) -> float | None:
    """Return the wait that a service asked for, 0 if it named none, or None for any other error.

    The service's answer may be in an exception that this one was raised from.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        with suppress(Exception):  # a user's exception may have anything under these names
            for holder in (error, getattr(error, "response", None)):
                if (seconds := _asked_by(holder)) is not None:
                    return seconds
        error = error.__cause__ or error.__context__
    return None


def _asked_by(holder: Any) -> float | None:
    """Read a response of httpx or requests, or an error of aiohttp or urllib."""
    status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
    headers = getattr(holder, "headers", None)
    if not isinstance(status, int) or status < 400:
        return None
    if not hasattr(headers, "get") and getattr(holder, "response", None) is not None:
        return None  # the headers are in the response, which is read next
    retry_after = headers.get("Retry-After") if headers else None
    if retry_after is not None and (status == TOO_MANY_REQUESTS or status >= 500):
        return _as_seconds(retry_after)
    return 0.0 if status == TOO_MANY_REQUESTS else None


def _as_seconds(retry_after: str) -> float:
    """Convert the header, which holds seconds or a date."""
    seconds = 0.0
    with suppress(ValueError):
        seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
    with suppress(ValueError):
        seconds = float(retry_after)
    return max(0.0, seconds) if math.isfinite(seconds) else 0.0
