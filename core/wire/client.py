"""The aggregator's server, as members call it. Every request is signed, and a transfer that breaks off resumes."""

import hashlib
import secrets
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import httpx
from eth_account.signers.local import LocalAccount

from fedledger.document import from_hex, to_hex
from fedledger.errors import Denied, Unreachable
from fedledger.seeds import Secrets
from fedledger.store import NotStored
from fedledger.wire.addresses import private_authority, require_safe
from fedledger.wire.messages import Domain

PIECE = 2**20


class AggregatorClient:
    def __init__(self, url: str, domain: Domain, key: LocalAccount) -> None:
        trusted = ssl.create_default_context(cafile=authority) if (authority := private_authority()) else True
        self._http = httpx.Client(base_url=require_safe(url), timeout=httpx.Timeout(120, connect=15), verify=trusted)
        self._domain = domain
        self._key = key
        self._partial = "", bytearray()

    def read(self, name: str) -> bytes:
        """If it breaks off, the next call for that file goes on from there."""
        got = self._partial[1] if self._partial[0] == name else bytearray()
        self._partial = name, got
        with self._open("GET", f"/store/{name}", headers={"Range": f"bytes={len(got)}-"} if got else {}) as response:
            for piece in response.iter_bytes():
                got += piece
        self._partial = "", bytearray()
        return bytes(got)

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
        """Sends what the aggregator does not hold yet, and gives its signed receipt."""
        path = f"/rounds/{round}/uploads/{hashlib.sha256(answer[:PIECE]).hexdigest()}"
        held = int(self._request("GET", path).json()) if len(answer) > PIECE else 0
        return from_hex(self._request("PUT", f"{path}/{held}", memoryview(answer)[held:]).text)

    def _request(self, method: str, path: str, body: bytes | memoryview = b"") -> httpx.Response:
        with self._open(method, path, body) as response:
            response.read()
        return response

    @contextmanager
    def _open(
        self, method: str, path: str, body: bytes | memoryview = b"", headers: dict[str, str] | None = None
    ) -> Iterator[httpx.Response]:
        """Past the server's rate limit it waits, and asks again."""
        while True:
            now, nonce = int(time.time()), secrets.token_bytes(32)
            signature = self._domain.request(f"{method} {path}", now, nonce).sign(self._key)
            signed = {"Authorization": f"Fedledger {now} {to_hex(nonce)} {to_hex(signature)}"}
            signed |= {"Content-Length": str(len(body)), **(headers or {})}
            pieces = (bytes(body[start : start + PIECE]) for start in range(0, len(body), PIECE))
            try:
                with self._http.stream(method, path, content=pieces, headers=signed) as response:
                    if response.is_success:
                        yield response
                        return
                    said = next(response.iter_text(500), "")
            except httpx.TransportError as error:
                raise Unreachable(f"the aggregator at {self._http.base_url} does not answer: {error}") from None
            if response.status_code == 404:
                raise NotStored(path.removeprefix("/store/"))
            if response.status_code != 429:
                kind = Unreachable if response.is_server_error else Denied
                raise kind(f"the aggregator refused {method} {path}: {said}")
            time.sleep(1)
