"""A loopback proxy that spoils a seeded share of HTTP and JSON-RPC replies, as gateways and hosted nodes do."""

import json
import random
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

PAGE = b"<html><body><h1>Please try again later</h1></body></html>"
# "dropped" never reaches the server, "lost" does and gets no reply, and "cut" gets half of one.
HTTP_FAULTS = ("404", "403", "429", "502", "503", "html", "dropped", "lost", "cut")
RPC_ERRORS = {
    "rate limit": {"code": -32005, "message": "daily request count exceeded, request rate limited"},
    "internal error": {"code": -32603, "message": "Internal error", "data": None},
    "header not found": {"code": -32000, "message": "header not found", "data": {"backend": 2}},
}
# What a lagging back end answers. The errors for a transaction come after it has been passed on.
LAGGING = {
    "eth_blockNumber": ("stale block number",),
    "eth_getBlockByNumber": ("null",),
    "eth_getBlockByHash": ("null",),
    "eth_getBlockReceipts": ("null",),
    "eth_getTransactionByHash": ("null", "indexing"),
    "eth_getTransactionReceipt": ("null", "indexing"),
    "eth_getLogs": ("empty logs",),
    "eth_call": ("0x",),
    "eth_getCode": ("0x",),
    "eth_sendRawTransaction": ("Known transaction", "Nonce too low"),
}
_ERRORS = RPC_ERRORS | {
    "indexing": {"code": -32000, "message": "transaction indexing is in progress"},
    "Known transaction": {"code": -32000, "message": "Known transaction"},
    "Nonce too low": {"code": -32001, "message": "Nonce too low"},
}
_RESULTS = {"null": None, "empty logs": [], "0x": "0x"}
_HOP_BY_HOP = ("host", "connection", "content-length", "transfer-encoding", "keep-alive", "date", "server")


class Proxy:
    """Its attributes may be changed while it runs.

    `share` of the replies are spoilt, in any way but those named in `spared`. `statuses` maps a pattern of paths to
    the status that they always get. `script` may name the fault for a JSON-RPC request, or give the `result` or
    `error` of its reply as a dict; where it returns None, chance decides. `faults` and `calls` count what happened.
    """

    def __init__(self, target, share, seed, spared, statuses, script):
        self.target, self.share, self.spared, self.statuses, self.script = target, share, spared, statuses, script
        self.url = None
        self.faults, self.calls = Counter(), Counter()
        self.http = httpx.Client(trust_env=False, timeout=120)
        self._random = random.Random(seed)
        self._lock = threading.Lock()

    def choose(self, path, call):
        """The fault for one request, or None."""
        with self._lock:
            self.calls[call["method"] if call else path] += 1
            fault = next((str(status) for pattern, status in self.statuses.items() if re.search(pattern, path)), None)
            if fault is None and call and self.script:
                fault = self.script(call)
            if fault is None and self._random.random() < self.share:
                kinds = [HTTP_FAULTS, RPC_ERRORS, LAGGING.get(call["method"], ())] if call else [HTTP_FAULTS]
                kinds = [[name for name in kind if name not in self.spared] for kind in kinds]
                fault = self._random.choice(self._random.choice([kind for kind in kinds if kind]))
            if isinstance(fault, str):
                self.faults[fault] += 1
            return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = json.loads(body) if self.command == "POST" and body.startswith(b"{") else None
        fault = proxy.choose(self.path, call)
        if isinstance(fault, dict):
            return self.answer_call(call, fault)
        if fault == "dropped":
            return self.hang_up()
        if fault and (fault == "html" or fault.isdecimal()):
            return self.submission(200 if fault == "html" else int(fault), PAGE, {"Content-Type": "text/html"})
        if fault in RPC_ERRORS:
            return self.answer_call(call, {"error": RPC_ERRORS[fault]})
        try:
            reply = proxy.http.request(self.command, proxy.target + self.path, content=body, headers=_end_to_end(self))
        except httpx.TransportError:
            return self.submission(502, PAGE, {"Content-Type": "text/html"})
        if fault == "lost":
            return self.hang_up()
        if fault in _RESULTS:
            return self.answer_call(call, {"result": _RESULTS[fault]})
        if fault == "stale block number":
            return self.answer_call(call, {"result": hex(max(0, int(reply.json()["result"], 16) - 3))})
        # A transaction that the node itself refused is neither known nor mined.
        if fault in _ERRORS and "error" not in reply.json():
            return self.answer_call(call, {"error": _ERRORS[fault]})
        return self.submission(reply.status_code, reply.content, _end_to_end(reply), cut=fault == "cut")

    do_GET = do_PUT = do_POST = relay

    def answer_call(self, call, fields):
        body = json.dumps({"jsonrpc": "2.0", "id": call.get("id"), **fields}).encode()
        self.submission(200, body, {"Content-Type": "application/json"})

    def submission(self, status, body, headers, cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
        if cut:
            self.hang_up()

    def hang_up(self):
        self.close_connection = True

    def log_message(self, *_):
        """Keeps each request out of the test's output."""


def _end_to_end(message):
    skipped = (*_HOP_BY_HOP, "accept-encoding", "content-encoding")
    return {name: value for name, value in message.headers.items() if name.lower() not in skipped}


@contextmanager
def proxy(target, share=0.0, seed=0, spared=(), statuses=None, script=None):
    """Serves a `Proxy` for the server at the URL `target`. Clients dial its `url`."""
    running = Proxy(target, share, seed, spared, statuses or {}, script)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, running.http:
        server.proxy = running
        running.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield running
        finally:
            server.shutdown()
