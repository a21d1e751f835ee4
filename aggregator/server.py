"""The aggregator's HTTP server. Each caller gets only what its role may read."""

import asyncio
import logging
import re
from collections.abc import Iterator

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from fedledger import store
from fedledger.accounting import MICRO
from fedledger.aggregator.gate import Gate
from fedledger.aggregator.inbox import NotWanted
from fedledger.aggregator.loop import Aggregator
from fedledger.aggregator.uploads import Uploads
from fedledger.contracts.values import Status
from fedledger.document import to_hex
from fedledger.errors import Malformed, Unreachable
from fedledger.hiding.stages import HOLDER, largest_answer, largest_reply
from fedledger.wire.client import PIECE
from fedledger.wire.monitoring import monitoring
from fedledger.wire.server import read_body, require_length

log = logging.getLogger(__name__)

_ROUND_FILE = re.compile(r"rounds/([0-9]{5})/([a-z]+\.[a-z]+|updates/[0-9]{1,6}\.update)")
_RANGE = re.compile(r"bytes=([0-9]{1,15})-")
_STATUS = {store.NotStored: 404, NotWanted: 409, Malformed: 400, ClientDisconnect: 400, Unreachable: 503, OSError: 507}
_ANSWERS_IN_MEMORY = 2


class Server:
    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator
        self._board = aggregator.board
        self._trail = aggregator.trail
        self._gate = Gate(aggregator.trail)
        self._uploads = Uploads(aggregator.folder.staging)
        self._checking = asyncio.Semaphore(_ANSWERS_IN_MEMORY)

    def app(self) -> Starlette:
        trail = self._trail
        gauges = {
            "rounds": ("Rounds that stand", lambda: len(trail.line)),
            "finished": ("1 once the run is over", lambda: bool(trail.finished)),
            "active_nodes": ("Nodes in good standing", lambda: sum(it.status is Status.ACTIVE for it in trail.nodes)),
            "penalised_nodes": (
                "Nodes that were ever penalised",
                lambda: sum(bool(it.penalties) for it in trail.nodes),
            ),
            "epsilon": (
                "Spent so far",
                lambda: sum(it.outcome.epsilon for it in trail.line[-1:] if it.outcome) / MICRO,
            ),
            "block": ("The last block read", lambda: trail.block),
        }
        routes = [
            Route("/store/{name:path}", self._file),
            Route("/names", self._names),
            Route("/trigger", self._trigger),
            Route("/secrets", self._secrets),
            Route("/rounds/{round:int}/answer", self._has_answer),
            Route("/rounds/{round:int}/uploads/{name}", self._held),
            Route("/rounds/{round:int}/uploads/{name}/{offset:int}", self._upload, methods=["PUT"]),
            Route("/rounds/{round:int}/question", self._question),
            Route("/rounds/{round:int}/replies/{stage}", self._reply, methods=["PUT"]),
            *monitoring(gauges),
        ]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(_STATUS, _refusal))

    def _file(self, request: Request) -> Response:
        caller, name = self._gate.caller(request), request.path_params["name"]
        if name == store.PRUNED:
            self._gate.require_insider(caller)
        elif name not in (store.AGREEMENT, store.FROZEN):
            match = _ROUND_FILE.fullmatch(name)
            if not match:
                raise store.NotStored(name)
            if match[2] not in (store.MODEL, store.RECORD):
                self._gate.require_insider(caller)
            if not self._finalised(int(match[1])):
                # Not "missing": an auditor that waits for fewer confirmations would take that for withholding.
                raise HTTPException(503, f"round {int(match[1])} is not finalised and confirmed yet")
        file, wanted = self._aggregator.folder.store.open(name), _RANGE.fullmatch(request.headers.get("range", ""))
        size = file.seek(0, 2)
        start = file.seek(min(size, int(wanted[1])) if wanted else 0)

        def pieces() -> Iterator[bytes]:
            with file:
                yield from iter(lambda: file.read(PIECE), b"")

        headers = {"Content-Length": str(size - start)}
        headers |= {"Content-Range": f"bytes {start}-{size - 1}/{size}"} if start else {}
        return StreamingResponse(pieces(), 206 if start else 200, headers, "application/octet-stream")

    def _finalised(self, round: int) -> bool:
        return round == 0 or any(it.outcome for it in self._trail.rounds[round - 1 : round])

    def _names(self, request: Request) -> Response:
        self._gate.require_insider(self._gate.caller(request))
        return JSONResponse(list(self._aggregator.folder.store.names()))

    def _secrets(self, request: Request) -> Response:
        self._gate.require_insider(self._gate.caller(request))
        return Response(self._aggregator.secrets.encode(), media_type="application/json")

    def _trigger(self, request: Request) -> Response:
        node = self._gate.node(request, in_good_standing=False)
        return Response(self._aggregator.archive.trigger(node.index), media_type="application/octet-stream")

    def _has_answer(self, request: Request) -> Response:
        node, round = self._gate.node(request), self._trail.open_round
        if round is None or round.number != request.path_params["round"]:
            return JSONResponse(True)
        return JSONResponse(node.index in self._aggregator.inbox.answers(round))

    async def _held(self, request: Request) -> Response:
        node = await run_in_threadpool(self._gate.node, request)
        return JSONResponse(self._uploads.held(node.index, request.path_params["name"]))

    async def _upload(self, request: Request) -> Response:
        inbox, (round, name, offset) = self._aggregator.inbox, request.path_params.values()
        node = await run_in_threadpool(self._gate.node, request)
        inbox.wanted(round, node)
        require_length(request, largest_answer(self._aggregator.archive.agreement) - offset)
        await self._uploads.receive(node.index, name, offset, request)
        async with self._checking:
            receipt = await run_in_threadpool(inbox.accept, round, node, self._uploads.take(node.index, request))
        return PlainTextResponse(to_hex(receipt))

    def _question(self, request: Request) -> Response:
        if asked := self._board.question(request.path_params["round"], self._party(request)):
            return Response(asked[1], headers={"fedledger-stage": asked[0]}, media_type="application/octet-stream")
        return Response(status_code=204)

    async def _reply(self, request: Request) -> Response:
        round, stage = request.path_params.values()
        self._board.require(round, stage, party := await run_in_threadpool(self._party, request))
        reply = await read_body(request, largest_reply(self._aggregator.archive.agreement, party))
        self._board.take(round, stage, party, reply)
        return Response(status_code=204)

    def _party(self, request: Request) -> int:
        caller, trail = self._gate.caller(request), self._trail
        if node := trail.node_at.get(caller):
            return node.index
        if caller != trail.auditors[0]:
            raise HTTPException(403, "only a node or the first auditor takes part in hiding")
        return HOLDER


def _refusal(request: Request, error: Exception) -> Response:
    status = next(status for kind, status in _STATUS.items() if isinstance(error, kind))
    if isinstance(error, OSError):
        log.error("cannot serve a member: %s", error)
        return PlainTextResponse(f"the aggregator's disk failed: {error.strerror}", status)
    return PlainTextResponse(str(error), status)
