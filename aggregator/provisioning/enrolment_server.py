"""The owner's HTTP routes, at which parties enrol."""

import re

from eth_keys.exceptions import BadSignature
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fedledger.aggregator.provisioning.owner import OwnerService
from fedledger.errors import Denied
from fedledger.protocol.document import from_hex
from fedledger.storage import store
from fedledger.storage.invitations import Invitation
from fedledger.storage.kit import KitRole
from fedledger.transport.enrolment import enrolling_address

_AUTHORIZATION = re.compile(r"Enrolment ([0-9a-f]{64}) (0x[0-9a-f]{128}1[bc])")
_STARTING_FILES = (store.AGREEMENT, store.FROZEN, store.round_file(0, store.MODEL))


def enrolment_routes(owner: OwnerService) -> list[Route]:
    """Each request needs a token, signed by the one key that it is bound to."""

    def caller(request: Request) -> Invitation:
        match = _AUTHORIZATION.fullmatch(request.headers.get("authorization", ""))
        if not match:
            raise HTTPException(403, "the kit's token is damaged; ask the owner for a new kit")
        try:
            invitation = owner.invitations.with_token(match[1])
            address = enrolling_address(match[1], from_hex(match[2]))
            if address == owner.address:
                raise Denied("that is the owner's key; each kit needs its own key")
            owner.invitations.bind(invitation, address)
        except (Denied, BadSignature) as refusal:
            raise HTTPException(403, str(refusal)) from None
        return invitation

    def enrol(request: Request) -> Response:
        return Response(owner.reply_to(caller(request)).encode(), media_type="application/json")

    def starting_file(request: Request) -> Response:
        name = request.path_params["name"]
        if caller(request).role is not KitRole.AGGREGATOR:
            raise HTTPException(403, "only the aggregator gets the store's files from the owner")
        if not owner.folder.deployed or name not in _STARTING_FILES or not owner.folder.store.holds(name):
            raise HTTPException(404)
        return Response(owner.folder.store.read(name), media_type="application/octet-stream")

    return [Route("/enrolment", enrol, methods=["POST"]), Route("/enrolment/store/{name:path}", starting_file)]
