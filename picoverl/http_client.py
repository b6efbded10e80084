"""JSON over HTTP, for the sandbox and for rollout servers."""

import functools
import ssl
from typing import Any
from urllib.parse import urlsplit

import httpx


def is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname)
    except ValueError:
        return False


def request_json(url: str, body: Any, timeout: float, use_proxy: bool = True) -> Any:
    """POST `body`, or GET if it is None. Return the decoded reply, or None if that is empty.

    Any failure to get a reply raises an OSError, which for a 404 is a FileNotFoundError.
    """
    try:
        reply = httpx.request(
            "GET" if body is None else "POST",
            url,
            json=body,
            timeout=timeout,
            trust_env=use_proxy,
            verify=_ssl_context(),
            follow_redirects=True,
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(str(error) or type(error).__name__) from error
    if not reply.is_success:
        message = f"{reply.url.path} answered {reply.status_code}: {reply.content[:300]!r}"
        if reply.status_code == 404:
            raise FileNotFoundError(message)
        cause = httpx.HTTPStatusError(message, request=reply.request, response=reply)
        raise OSError(message) from cause  # which tells a rate limit from a failure
    if not reply.content:
        return None
    return reply.json()


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    """Load the system's certificates once. httpx would load its own for every request."""
    return ssl.create_default_context()
