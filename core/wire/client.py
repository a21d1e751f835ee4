"""The aggregator's server, as members call it. Every request is signed."""

import secrets
import time
from collections.abc import Iterator
from urllib.parse import quote

import httpx
from eth_account.signers.local import LocalAccount

from fedledger.document import from_hex, to_hex
from fedledger.errors import Failure
from fedledger.seeds import Secrets
from fedledger.store import NotStored
from fedledger.wire.addresses import require_safe
from fedledger.wire.messages import Domain


class Unreachable(Failure):
    """A server did not answer. Trying again later may work."""


class Denied(Failure):
    """A server answered, and said no."""


class AggregatorClient:
    def __init__(self, url: str, domain: Domain, key: LocalAccount) -> None:
        self._http = httpx.Client(base_url=require_safe(url), timeout=120)
        self._domain = domain
        self._key = key

    def read(self, name: str) -> bytes:
        return self._request("GET", f"/store/{name}").content

    def names(self) -> Iterator[str]:
        return map(str, self._request("GET", "/names").json())

    def secrets(self) -> Secrets:
        return Secrets.decode(self._request("GET", "/secrets").content)

    def own_trigger(self) -> bytes:
        return self._request("GET", "/trigger").content

    def has_answer(self, round: int) -> bool:
        return bool(self._request("GET", f"/rounds/{round}/answer").json())

    def question(self, round: int) -> tuple[str, bytes] | None:
        """The stage of hiding that waits for this party's reply, and what it is given."""
        response = self._request("GET", f"/rounds/{round}/question")
        return (stage, response.content) if (stage := response.headers.get("fedledger-stage")) else None

    def reply(self, round: int, stage: str, reply: bytes) -> None:
        self._request("PUT", f"/rounds/{round}/replies/{quote(stage, safe='')}", reply)

    def upload(self, round: int, answer: bytes) -> bytes:
        """Gives the aggregator's signed receipt."""
        return from_hex(self._request("PUT", f"/rounds/{round}/answer", answer).text)

    def _request(self, method: str, path: str, body: bytes | None = None) -> httpx.Response:
        now, nonce = int(time.time()), secrets.token_bytes(32)
        signature = self._domain.request(f"{method} {path}", now, nonce).sign(self._key)
        headers = {"Authorization": f"Fedledger {now} {to_hex(nonce)} {to_hex(signature)}"}
        try:
            response = self._http.request(method, path, content=body, headers=headers)
        except httpx.TransportError as error:
            raise Unreachable(f"the aggregator at {self._http.base_url} does not answer: {error}") from None
        if response.status_code == 404:
            raise NotStored(path.removeprefix("/store/"))
        if not response.is_success:
            kind = Unreachable if response.is_server_error else Denied
            raise kind(f"the aggregator refused {method} {path}: {response.text[:500]}")
        return response
