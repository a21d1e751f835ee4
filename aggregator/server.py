"""The aggregator's HTTP server. Every request is signed, works once, and gets only what its role may read."""

import re
import threading
import time
from collections import OrderedDict

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from fedledger import store
from fedledger.aggregator.inbox import NotWanted
from fedledger.aggregator.loop import Aggregator
from fedledger.contracts.folding import NodeTrail
from fedledger.document import from_hex, to_hex
from fedledger.errors import Malformed
from fedledger.hiding.stages import HOLDER, largest_answer, largest_reply
from fedledger.wire.client import Unreachable
from fedledger.wire.server import read_body

CLOCK_SKEW_SECONDS = 300
_AUTHORIZATION = re.compile(r"Fedledger ([0-9]{1,12}) (0x[0-9a-f]{64}) (0x[0-9a-f]{130})")
_ROUND_FILE = re.compile(r"rounds/([0-9]{5})/([a-z]+\.[a-z]+|updates/[0-9]{1,6}\.update)")
_STATUS = {store.NotStored: 404, NotWanted: 409, Malformed: 400, Unreachable: 503}


class Server:
    def __init__(self, aggregator: Aggregator) -> None:
        self._board = aggregator.board
        self._aggregator = aggregator
        self._trail = aggregator.trail
        self._nonces: OrderedDict[str, float] = OrderedDict()
        self._lock = threading.Lock()
        # Nonces are forgotten at a restart, so nothing signed before it is taken.
        self._started = int(time.time())

    def app(self) -> Starlette:
        routes = [
            Route("/store/{name:path}", self._file),
            Route("/names", self._names),
            Route("/trigger", self._trigger),
            Route("/secrets", self._secrets),
            Route("/rounds/{round:int}/answer", self._has_answer),
            Route("/rounds/{round:int}/answer", self._upload, methods=["PUT"]),
            Route("/rounds/{round:int}/question", self._question),
            Route("/rounds/{round:int}/replies/{stage}", self._reply, methods=["PUT"]),
        ]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(_STATUS, _refusal))

    def _file(self, request: Request) -> Response:
        caller, name = self._caller(request), request.path_params["name"]
        if name not in (store.AGREEMENT, store.FROZEN):
            match = _ROUND_FILE.fullmatch(name)
            if not match:
                raise store.NotStored(name)
            if not self._finalised(int(match[1])):
                # Not "missing": an auditor that waits for fewer confirmations would take that for withholding.
                raise HTTPException(503, f"round {int(match[1])} is not finalised and confirmed yet")
            if match[2] not in (store.MODEL, store.RECORD):
                self._require_insider(caller)
        return Response(self._aggregator.archive.source.read(name), media_type="application/octet-stream")

    def _finalised(self, round: int) -> bool:
        return round == 0 or any(it.outcome for it in self._trail.rounds[round - 1 : round])

    def _names(self, request: Request) -> Response:
        self._require_insider(self._caller(request))
        return JSONResponse(list(self._aggregator.archive.source.names()))

    def _secrets(self, request: Request) -> Response:
        self._require_insider(self._caller(request))
        return Response(self._aggregator.secrets.encode(), media_type="application/json")

    def _trigger(self, request: Request) -> Response:
        node = self._node(request, in_good_standing=False)
        return Response(self._aggregator.archive.trigger(node.index), media_type="application/octet-stream")

    def _has_answer(self, request: Request) -> Response:
        node, round = self._node(request), self._trail.open_round
        if round is None or round.number != request.path_params["round"]:
            return JSONResponse(True)
        return JSONResponse(node.index in self._aggregator.inbox.answers(round))

    async def _upload(self, request: Request) -> Response:
        inbox, round = self._aggregator.inbox, request.path_params["round"]
        node = await run_in_threadpool(self._node, request)
        inbox.wanted(round, node)
        data = await read_body(request, largest_answer(self._aggregator.archive.agreement))
        return PlainTextResponse(to_hex(await run_in_threadpool(inbox.accept, round, node, data)))

    def _question(self, request: Request) -> Response:
        if asked := self._board.question(request.path_params["round"], self._party(request)):
            return Response(asked[1], headers={"fedledger-stage": asked[0]}, media_type="application/octet-stream")
        return Response(status_code=204)

    async def _reply(self, request: Request) -> Response:
        round, stage = request.path_params["round"], request.path_params["stage"]
        self._board.require(round, stage, party := await run_in_threadpool(self._party, request))
        reply = await read_body(request, largest_reply(self._aggregator.archive.agreement, party))
        self._board.take(round, stage, party, reply)
        return Response(status_code=204)

    def _party(self, request: Request) -> int:
        caller, trail = self._caller(request), self._trail
        if node := trail.node_at.get(caller):
            return node.index
        if caller != trail.auditors[0]:
            raise HTTPException(403, "only a node or the first auditor takes part in hiding")
        return HOLDER

    def _node(self, request: Request, in_good_standing: bool = True) -> NodeTrail:
        if node := self._trail.node_at.get(self._caller(request, in_good_standing)):
            return node
        raise HTTPException(403, "only a node may ask this")

    def _require_insider(self, caller: str) -> None:
        if not self._trail.is_insider(caller):
            raise HTTPException(403, "only the aggregator and the auditors may read this")

    def _caller(self, request: Request, in_good_standing: bool = True) -> str:
        trail = self._trail
        if not (match := _AUTHORIZATION.fullmatch(request.headers.get("authorization", ""))):
            raise HTTPException(401, "the request is not signed")
        signed, now = int(match[1]), time.time()
        if abs(signed - now) > CLOCK_SKEW_SECONDS:
            raise HTTPException(401, f"the request's time is over {CLOCK_SKEW_SECONDS} s off; set the clock")
        if signed < self._started:
            raise HTTPException(503, "the request was signed before this server started; send a new one")
        line = f"{request.method} {request.url.path}"
        caller = trail.federation.domain.request(line, signed, from_hex(match[2])).signer(from_hex(match[3])) or ""
        trail.refresh()
        node = trail.node_at.get(caller)
        member = node is not None and (trail.may_read_models(node) or not in_good_standing)
        if not (member or trail.is_insider(caller) or caller == trail.federation.owner):
            raise HTTPException(403, "the signer is no member of this federation")
        with self._lock:
            while self._nonces and next(iter(self._nonces.values())) < now - 2 * CLOCK_SKEW_SECONDS:
                self._nonces.popitem(last=False)
            if match[2] in self._nonces:
                raise HTTPException(401, "this request has been used before")
            self._nonces[match[2]] = now
        return caller


def _refusal(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), next(status for kind, status in _STATUS.items() if isinstance(error, kind)))
