"""One party of a secure job, run as a script. It reads its order from standard input, and prints the result.

MPyC reads the parties' addresses from the command line as it is imported, so nothing else imports this file.
"""

import asyncio
import json
import socket
import sys
from typing import Any
from unittest.mock import patch

from mpyc.runtime import mpc


async def median(values: list[int], bits: int) -> int:
    """Bisects the range of values. Each step opens one bit, which the median itself would show."""
    secure_integer = mpc.SecInt(bits)
    low, high = -(1 << (bits - 1)), 1 << (bits - 1)
    while low < high:
        pivot = (low + high) // 2
        surplus = sum(1 if value <= pivot else -1 for value in values)
        if await mpc.output(mpc.sum(mpc.input(secure_integer(surplus))) >= 0):
            high = pivot
        else:
            low = pivot + 1
    return low


async def highest(values: list[int], bits: int) -> int:
    """Opens only the index of the first party whose one value is the highest."""
    (value,) = values
    index, _ = mpc.argmax(mpc.input(mpc.SecInt(bits)(value)))
    return int(await mpc.output(index))


async def main(order: dict[str, Any]) -> None:
    """Joins the other parties, runs the job, and prints its result."""
    loop, listener = asyncio.get_running_loop(), socket.socket(fileno=order["listener"])
    create_server = loop.create_server
    # MPyC would listen on every interface. It gets the loopback socket that was bound for it.
    with patch.object(loop, "create_server", lambda factory, **_: create_server(factory, sock=listener)):
        await mpc.start()
    result = await {"median": median, "highest": highest}[order["job"]](order["values"], order["bits"])
    await mpc.shutdown()
    print(result)


if __name__ == "__main__":
    mpc.run(main(json.load(sys.stdin)))
