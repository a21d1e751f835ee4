"""Serves an app in a background thread."""

import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from fedledger.errors import BadInput
from fedledger.transport.addresses import is_loopback

# A client that keeps an idle TLS connection open makes every shutdown wait out its time limit, and that is no error.
logging.getLogger("uvicorn.error").addFilter(lambda record: not record.getMessage().startswith("Cancel 0 running"))


@dataclass(frozen=True)
class Listener:
    """Where a server listens, and with which TLS certificate. Port 0 takes any free port."""

    host: str = "127.0.0.1"
    port: int = 0
    certificate: Path | None = None
    private_key: Path | None = None

    def __post_init__(self) -> None:
        if not self.certificate and not is_loopback(self.host):
            raise BadInput(f"{self.host} is not loopback, so it needs TLS; give --tls-cert and --tls-key")


@contextmanager
def serve(app: Starlette, listener: Listener) -> Iterator[str]:
    """Serves an app until the block ends, and gives the URL that it answers on."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=2,
        ssl_certfile=listener.certificate,
        ssl_keyfile=listener.private_key,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise BadInput(f"cannot use the TLS certificate and key: {error}") from None
    try:
        family, *_, address = socket.getaddrinfo(listener.host, listener.port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family)
    except OSError as error:
        raise BadInput(
            f"cannot listen on {listener.host}:{listener.port}: {error.strerror}; try another --port"
        ) from None
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([bound],), daemon=True)
    thread.start()
    host = f"[{listener.host}]" if ":" in listener.host else listener.host
    try:
        yield f"{'https' if listener.certificate else 'http'}://{host}:{bound.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
        bound.close()


async def read_body(request: Request, limit: int) -> bytes:
    """Reads a request's body, unless it is longer than `limit` bytes."""
    require_length(request, limit)
    try:
        return await request.body()
    except ClientDisconnect:
        raise HTTPException(400, "the connection broke before the body had come") from None


def require_length(request: Request, limit: int) -> None:
    """Refuses a body that is too long before it is buffered."""
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or "transfer-encoding" in request.headers:
        raise HTTPException(411, "a request must state its length")
    if int(length) > limit:
        raise HTTPException(413, f"the body has {length} bytes, and the limit is {limit}")
