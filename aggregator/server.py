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
from fedledger.absence import OwnReasons
from fedledger.accounting import MICRO
from fedledger.aggregator.gate import Gate
from fedledger.aggregator.loop import Aggregator
from fedledger.aggregator.reasons import Reasons
from fedledger.aggregator.uploads import Uploads
from fedledger.contracts import access
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.values import Status
from fedledger.document import to_hex
from fedledger.errors import Malformed, NotWanted, Unreachable
from fedledger.hiding.stages import HOLDER, largest_answer, largest_reply
from fedledger.wire.client import PIECE
from fedledger.wire.monitoring import monitoring
from fedledger.wire.server import read_body, require_length

log = logging.getLogger(__name__)

_ROUND_FILE = re.compile(r"rounds/([0-9]{5})/([a-z]+\.[a-z]+|updates/([0-9]{1,6})\.update)")
_RANGE = re.compile(r"bytes=([0-9]{1,15})-")
_STATUS = {store.NotStored: 404, NotWanted: 409, Malformed: 400, ClientDisconnect: 400, Unreachable: 503, OSError: 507}
_ANSWERS_IN_MEMORY = 2


class Server:
    """The routes of the aggregator's HTTP API."""

    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator
        self._board = aggregator.board
        self._trail = aggregator.trail
        self._gate = Gate(aggregator.trail, aggregator.folder.private / "nonces.sqlite")
        # Under privacy or hiding a node is told nothing that the chain does not show.
        guarded = aggregator.archive.agreement.terms.guarded
        self._reasons = Reasons(aggregator.trail, None) if guarded else aggregator.reasons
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
            Route("/reasons/{after:int}", self._own_reasons),
            Route("/rounds/{round:int}/seeds", self._seeds),
            Route("/rounds/{round:int}/state", self._state),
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
        self._require_readable(caller, name)
        file, wanted = self._aggregator.folder.store.open(name), _RANGE.fullmatch(request.headers.get("range", ""))
        size = file.seek(0, 2)
        start = file.seek(min(size, int(wanted[1])) if wanted else 0)

        def pieces() -> Iterator[bytes]:
            with file:
                yield from iter(lambda: file.read(PIECE), b"")

        headers = {"Content-Length": str(size - start)}
        headers |= {"Content-Range": f"bytes {start}-{size - 1}/{size}"} if start else {}
        return StreamingResponse(pieces(), 206 if start else 200, headers, "application/octet-stream")

    def _require_readable(self, caller: str, name: str) -> None:
        if name in (store.AGREEMENT, store.FROZEN, store.round_file(0, store.MODEL)):
            return
        if name == store.PRUNED:
            self._require_replaying(caller)
            return
        match = _ROUND_FILE.fullmatch(name)
        if not match or not int(match[1]):
            raise store.NotStored(name)
        trail = self._trail
        if match[2] in (store.MODEL, store.RECORD):
            round = self._finalised(int(match[1]))
            member = caller in trail.node_at or caller in (trail.aggregator, trail.federation.owner)
            if not member and access.is_after_their_time(trail, caller, round):
                raise HTTPException(403, f"round {round.number} was opened after this auditor was replaced")
        elif match[3]:
            self._gate.require_official(caller)
            if not access.may_read_update(trail, caller, self._finalised(int(match[1])), int(match[3])):
                raise HTTPException(403, f"node {match[3]} has not accepted this auditor for that round")
        else:
            self._readable_round(caller, int(match[1]))

    def _finalised(self, number: int) -> RoundTrail:
        rounds = self._trail.rounds
        if not 1 <= number <= len(rounds) or rounds[number - 1].outcome is None:
            raise HTTPException(503, f"round {number} is not finalised and confirmed yet")
        return rounds[number - 1]

    def _readable_round(self, caller: str, number: int) -> RoundTrail:
        self._gate.require_official(caller)
        round = self._finalised(number)
        if not access.may_read_round(self._trail, caller, round):
            raise HTTPException(403, f"not every node of round {number} has accepted this auditor for it")
        return round

    def _require_replaying(self, caller: str) -> None:
        """The pruning marker holds the screens' state, so it goes only to an official who may replay some round."""
        self._gate.require_official(caller)
        line = self._trail.line
        if line and not any(access.may_read_round(self._trail, caller, round) for round in reversed(line)):
            raise HTTPException(403, "the nodes have not accepted this auditor for any round")

    def _names(self, request: Request) -> Response:
        self._gate.require_official(self._gate.caller(request))
        return JSONResponse(list(self._aggregator.folder.store.names()))

    def _seeds(self, request: Request) -> Response:
        round = self._readable_round(self._gate.caller(request), request.path_params["round"])
        return Response(self._aggregator.seeds(round).encode(), media_type="application/json")

    def _state(self, request: Request) -> Response:
        round = self._finalised(request.path_params["round"])
        caller = self._gate.caller(request)
        self._gate.require_official(caller)
        following = (later for later in self._trail.line if later.parent == round.number)
        if not any(access.may_read_round(self._trail, caller, later) for later in following):
            raise HTTPException(403, f"the nodes have not accepted this auditor for the round after {round.number}")
        return Response(self._aggregator.signed_state(round.number), media_type="application/octet-stream")

    def _trigger(self, request: Request) -> Response:
        node = self._gate.node(request, in_good_standing=False)
        return Response(self._aggregator.archive.trigger(node.index), media_type="application/octet-stream")

    def _own_reasons(self, request: Request) -> Response:
        node = self._gate.node(request, in_good_standing=False)
        own = OwnReasons(reasons=self._reasons.of_node(node, request.path_params["after"]))
        return Response(own.encode(), media_type="application/json")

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
        if caller != (trail.open_round or trail).auditors[0]:
            raise HTTPException(403, "only a node or the first auditor takes part in hiding")
        return HOLDER


def _refusal(request: Request, error: Exception) -> Response:
    status = next(status for kind, status in _STATUS.items() if isinstance(error, kind))
    if isinstance(error, OSError):
        log.error("cannot serve a member: %s", error)
        return PlainTextResponse(f"the aggregator's disk failed: {error.strerror}", status)
    return PlainTextResponse(str(error), status)
