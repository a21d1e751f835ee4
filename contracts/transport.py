"""JSON-RPC over HTTP, as a web3 provider."""

from typing import Any

import httpx
from web3.providers import JSONBaseProvider
from web3.types import RPCEndpoint, RPCResponse

from fedledger.errors import Unreachable
from fedledger.transport.addresses import http_client


class HttpTransport(JSONBaseProvider):
    """A web3 provider that makes each request once. Errors name only the host, since a URL may hold an API key."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._http = http_client(url, read_seconds=300)
        self._url = url
        self._host = httpx.URL(url).netloc.decode()

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        """Posts one request, and returns the decoded reply."""
        body = self.encode_rpc_request(method, params)
        try:
            response = self._http.post(self._url, content=body, headers={"Content-Type": "application/json"})
        except httpx.HTTPError as error:
            hint = "set FEDLEDGER_CA if it has a private CA" if "SSL" in str(error) else "is a chain there?"
            raise Unreachable(f"no JSON-RPC answer from {self._host} ({type(error).__name__}); {hint}") from None
        # Some gateways send a JSON-RPC error under an HTTP error status, so the body decides.
        try:
            decoded: RPCResponse = response.json()
        except ValueError:
            raise Unreachable(
                f"no JSON-RPC answer from {self._host} (HTTP status {response.status_code}); is a chain there?"
            ) from None
        return decoded
