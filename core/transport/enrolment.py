"""Enrolment, as a party asks for it: it shows the owner its one-time token, signed by its own new key."""

import httpx
from eth_account import Account
from eth_account.messages import SignableMessage, encode_defunct
from eth_account.signers.local import LocalAccount

from fedledger.errors import Denied, Unreachable
from fedledger.protocol.document import Document, to_hex
from fedledger.storage.store import NotStored
from fedledger.transport.addresses import http_client
from fedledger.transport.http_client import READ_SECONDS


class EnrolmentReply(Document):
    """The owner's reply: the federation's address once the party has its role there, or else what it waits for."""

    contract: str | None = None
    waiting_for: str = ""


def enrolling_address(token: str, signature: bytes) -> str:
    """The address of the key that signed a token."""
    return str(Account.recover_message(_message(token), signature=signature))


def _message(token: str) -> SignableMessage:
    return encode_defunct(text=f"fedledger enrolment {token}")


class OwnerClient:
    """One party's connection to the owner. Every request can be made again."""

    def __init__(self, url: str, token: str, key: LocalAccount) -> None:
        self._http = http_client(url, READ_SECONDS)
        signature = to_hex(key.sign_message(_message(token)).signature)
        self._http.headers["Authorization"] = f"Enrolment {token} {signature}"

    def enrol(self) -> str:
        """Binds the key to the token's party, and returns the contract. It is `Unreachable` until that is on chain."""
        reply = EnrolmentReply.decode(self._request("POST", "/enrolment"))
        if reply.contract is None:
            raise Unreachable(f"enrolled, and the owner waits for {reply.waiting_for}")
        return reply.contract

    def read(self, name: str) -> bytes:
        """One of the files that a new store starts with. Only the aggregator may ask."""
        return self._request("GET", f"/enrolment/store/{name}")

    def _request(self, method: str, path: str) -> bytes:
        try:
            response = self._http.request(method, path)
        except httpx.RequestError as error:
            raise Unreachable(f"the owner at {self._http.base_url} does not answer: {error}") from None
        if response.status_code == httpx.codes.FORBIDDEN:
            raise Denied(response.text)
        if response.status_code == httpx.codes.NOT_FOUND:
            raise NotStored(path.removeprefix("/enrolment/store/"))
        if not response.is_success:
            raise Unreachable(f"the owner at {self._http.base_url} answers with status {response.status_code}")
        return response.content
