"""Whom a client dials, and whom it trusts. Plain HTTP is for loopback alone."""

import ipaddress
import os
import ssl
from urllib.parse import urlsplit

import httpx

from fedledger.errors import BadInput


def is_loopback(host: str) -> bool:
    """Whether a host name or address is this machine's own."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_safe(url: str) -> str:
    """Returns a URL, unless it is malformed or would send plain HTTP to another machine."""
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
    except ValueError as error:
        raise BadInput(f"{url} is not a URL: {error}") from None
    if parts.scheme not in ("http", "https") or not host:
        raise BadInput(f"{url} is not a URL; write it as http://127.0.0.1:8545 or https://host")
    if parts.scheme == "http" and not is_loopback(host):
        raise BadInput(f"{url} is not on this machine, so it needs TLS; use https://")
    return url


def private_authority() -> str | None:
    """The file of the consortium's own CA, which then takes the public ones' place."""
    path = os.environ.get("FEDLEDGER_CA")
    if path:
        try:
            ssl.create_default_context(cafile=path)
        except OSError as error:
            raise BadInput(f"FEDLEDGER_CA: cannot read {path}: {error}; name a PEM file of CA certificates") from None
    return path or None


def http_client(url: str, read_seconds: float) -> httpx.Client:
    """A client for the server at `url`. It trusts the consortium's CA, and on loopback ignores `http_proxy`."""
    loopback = is_loopback(urlsplit(require_safe(url)).hostname or "")
    authority = private_authority()
    trusted = ssl.create_default_context(cafile=authority) if authority else True
    # A client that is given its transport takes no proxy from the environment.
    direct = httpx.HTTPTransport(verify=trusted) if loopback else None
    return httpx.Client(base_url=url, timeout=httpx.Timeout(read_seconds, connect=15), verify=trusted, transport=direct)
