"""Small files that are downloaded once and stored in the user's cache directory."""

from collections.abc import Callable
from pathlib import Path

import requests
from huggingface_hub import is_offline_mode

from datamodules.caching import dependencies
from xprops.downloads import NotCachedError, run_download
from xprops.errors import XPropsError
from xprops.seeding import hash_json
from xprops.storage import atomic_write, get_cache_directory

TIMEOUT_SECONDS = 30
MAX_BYTES = 256 * 2**20
CHUNK_BYTES = 2**20


def download_file(url: str, validate: Callable[[Path], object], *, option: str) -> Path:
    """Download a file unless it is cached.

    Args:
        url: An HTTP or HTTPS URL.
        validate: Raises `XPropsError` for unexpected content, such as a proxy's login page, which is then not cached.
        option: The command-line option that takes a local copy, for error messages.

    Returns:
        The path of the cached file.
    """
    cache_path = get_cache_directory("downloads") / hash_json(url)
    resource = f"the file {url}"
    remedy = f"Pass a local copy with {option}=FILE."

    def download_to_cache() -> None:
        if cache_path.exists():  # Another process downloaded it while this process waited for the lock.
            return
        with atomic_write(cache_path) as temporary_path:
            _stream_to_file(url, temporary_path)
            with dependencies.record_dependencies():  # The corpus cache must not depend on the temporary path.
                validate(temporary_path)

    if cache_path.exists():
        return cache_path
    if is_offline_mode():
        raise NotCachedError(resource, remedy)
    try:
        run_download(resource, download_to_cache)
    except (OSError, ValueError) as error:
        reason = "unexpected content" if isinstance(error, XPropsError) else error
        raise XPropsError(f"Could not download {url} ({reason}). {remedy}") from error
    return cache_path


def _stream_to_file(url: str, path: Path) -> None:
    with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        response.raise_for_status()
        for chunk in response.iter_content(CHUNK_BYTES):
            file.write(chunk)
            if file.tell() > MAX_BYTES:
                raise OSError(f"it exceeds {MAX_BYTES:,} bytes")
