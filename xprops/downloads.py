"""The policy for every download: one process at a time, retries with backoff, and offline mode."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from http import HTTPStatus
from time import sleep

import requests
from filelock import FileLock
from huggingface_hub import constants, is_offline_mode
from huggingface_hub.utils import httpx

from xprops.errors import XPropsError
from xprops.seeding import hash_json
from xprops.storage import get_cache_directory

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16)
NETWORK_ERRORS = (
    ConnectionError,
    TimeoutError,
    httpx.TransportError,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
)
MAX_TIMEOUT_SECONDS = 24 * 60 * 60
DOWNLOAD_HINT = "On a machine with network access that shares this cache, run"


class NotCachedError(XPropsError):
    """Raised on a cache miss in offline mode."""

    def __init__(self, resource: str, remedy: str = "") -> None:
        message = (
            f"HF_HUB_OFFLINE is set, and the cache lacks {resource}. "
            f"{DOWNLOAD_HINT} `python run.py download` with the run's config, or unset HF_HUB_OFFLINE."
        )
        super().__init__(f"{message} {remedy}".rstrip())
        self.resource = resource


def run_download[Result](resource: str, download: Callable[[], Result]) -> Result:
    """Call `download` under a file lock, and retry it after transient network errors.

    Args:
        resource: Identifies the lock, and names the resource in messages, such as "the model facebook/bart-large".
        download: Populates a cache if necessary. In offline mode it must only read that cache, and raise
            `OSError` or `ValueError` on a cache miss.

    Returns:
        The result of `download`.
    """
    if is_offline_mode():
        try:
            return download()
        except (OSError, ValueError) as error:
            raise NotCachedError(resource) from error

    # httpx raises OverflowError on a new connection if its timeout exceeds the 24 days that epoll accepts.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    with ExitStack() as exit_stack:
        with suppress(OSError):  # A read-only XPROPS_CACHE must not block resources in the Hugging Face cache.
            exit_stack.enter_context(FileLock(get_cache_directory("locks") / hash_json(resource)))
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return download()
            except Exception as error:
                if not is_transient_error(error):
                    raise
                log.warning(
                    "Download of %s failed (%s). Retrying in %s s.", resource, type(error).__name__, delay_seconds
                )
            sleep(delay_seconds)
        return download()


def is_transient_error(error: BaseException) -> bool:
    """Whether `error` was caused by a network failure or by HTTP status 408, 429 or 5xx."""
    for cause in iterate_causes(error):
        status_code = getattr(getattr(cause, "response", None), "status_code", None)
        if status_code is not None and status_code >= HTTPStatus.BAD_REQUEST:
            is_server_error = status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
            return is_server_error or status_code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        if isinstance(cause, NETWORK_ERRORS):
            return True
    return False


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chained exceptions. huggingface_hub and datasets wrap HTTP errors in their own types."""
    visited_errors: list[BaseException] = []
    while error is not None and error not in visited_errors:  # datasets re-raises a cause from within its wrapper.
        yield error
        visited_errors.append(error)
        error = error.__cause__ or error.__context__
