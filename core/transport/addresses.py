"""Whom a client dials, and whom it trusts. Plain HTTP is for loopback alone."""

import base64
import ipaddress
import os
import ssl
from urllib.parse import urlsplit

import httpx

from fedledger.errors import BadInput

# What follows this in a URL is the server's own certificate, in DER and URL-safe Base64.
PIN = "#certificate="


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
    _pinned_context(url)
    return url


def without_pin(url: str) -> str:
    """A URL without the certificate that it may carry."""
    return url.partition(PIN)[0]


def _pinned_context(url: str) -> ssl.SSLContext | None:
    """TLS settings that accept only the certificate which a URL carries, or None if it carries none."""
    if PIN not in url:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The one certificate identifies the server, under whichever name it is reached.
    context.check_hostname = False
    try:
        context.load_verify_locations(cadata=base64.urlsafe_b64decode(url.partition(PIN)[2]))
    except (ValueError, ssl.SSLError):
        raise BadInput(f"the certificate in the URL of {without_pin(url)} is damaged; copy the URL again") from None
    return context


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
    """A client for the server at `url`. On loopback it ignores `http_proxy`.

    It trusts the certificate in the URL, or else the consortium's CA, or else the public ones.
    """
    loopback = is_loopback(urlsplit(require_safe(url)).hostname or "")
    trusted = _pinned_context(url) or _authorities()
    # A client that is given its transport takes no proxy from the environment.
    direct = httpx.HTTPTransport(verify=trusted) if loopback else None
    timeout = httpx.Timeout(read_seconds, connect=min(15, read_seconds))
    return httpx.Client(base_url=without_pin(url), timeout=timeout, verify=trusted, transport=direct)


def _authorities() -> ssl.SSLContext | bool:
    authority = private_authority()
    return ssl.create_default_context(cafile=authority) if authority else True
