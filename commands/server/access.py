"""Request authorization: by API key if XPROPS_API_KEY is set, and otherwise by a loopback Host header."""

import re
import secrets
from collections.abc import Mapping
from ipaddress import ip_address

from commands.server.schema import RequestError
from xprops.errors import XPropsError

API_KEY_VARIABLE = "XPROPS_API_KEY"


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address. No DNS lookup is performed."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_api_key(host: str, api_key: str | None) -> None:
    """Raise `XPropsError` if `host` is not a loopback address and `api_key` is None or empty."""
    if not api_key and not is_loopback(host):
        raise XPropsError(
            f"--host={host} is not a loopback address, so the server requires an API key."
            f" Set the environment variable {API_KEY_VARIABLE}, or remove --host."
        )


def authorize_request(headers: Mapping[str, str], api_key: str | None) -> None:
    """Validate the Authorization header if `api_key` is set, and otherwise the Host header.

    Raises:
        RequestError: Status 401 if the bearer token differs from `api_key`; status 403 if `api_key` is None or empty
            and the Host header is not a loopback host.
    """
    hostname = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]").lower()
    if api_key:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode("latin-1"), api_key.encode()):
            message = "The API key is missing or invalid. Send it as `Authorization: Bearer KEY`."
            raise RequestError(401, message, code="invalid_api_key")
    elif not is_loopback(hostname):  # prevents DNS rebinding to 127.0.0.1
        raise RequestError(403, f"Host {hostname!r} is not a loopback host. To allow it, set {API_KEY_VARIABLE}.")
