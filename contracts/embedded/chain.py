"""Mines each signed transaction into a block of its own, and journals it before anyone hears of it."""

import errno
import os
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

import rlp
from eth.abc import BlockAPI, BlockHeaderAPI, ComputationAPI, SignedTransactionAPI
from eth.chains.base import MiningChain
from eth.db.atomic import AtomicDB
from eth.exceptions import OutOfGas, PyEVMError
from eth.vm.forks import PragueVM
from eth.vm.spoof import SpoofTransaction
from eth_keys.exceptions import BadSignature
from eth_tester import PyEVMBackend
from eth_typing import Address
from eth_utils.exceptions import ValidationError

from fedledger.contracts.embedded.journal import Block, BrokenJournal, Genesis, Journal
from fedledger.contracts.embedded.rpc_json import receipt_json
from fedledger.contracts.embedded.snapshot import Snapshot
from fedledger.contracts.pending_transaction import EMBEDDED_GAS_LIMIT as GAS_LIMIT
from fedledger.errors import BadInput, Failure
from fedledger.protocol.document import from_hex, to_hex
from fedledger.storage.run_directory import exclusive

GENESIS_BALANCE = 10**30


class Refused(Failure):
    """A transaction that no chain would mine."""


class WrongSnapshot(Failure):
    """The snapshot, which queries read, is not what the journal gives."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(
            f"{folder / 'snapshot.sqlite'} does not agree with the chain's journal ({cause}), so queries that read it "
            "may be wrong; stop any process that uses it and delete it, and the journal rebuilds it"
        )


class ExecutionReverted(Exception):
    """A call or a transaction that the EVM reverted, with the bytes that it returned."""

    def __init__(self, output: bytes) -> None:
        super().__init__("execution reverted")
        self.output = output


class _SameSecondVM(PragueVM):
    """Lets blocks share a second, as rollups do. Otherwise a burst of them would run deadlines out."""

    @classmethod
    def validate_header(cls, header: BlockHeaderAPI, parent_header: BlockHeaderAPI) -> None:
        super().validate_header(header, parent_header.copy(timestamp=parent_header.timestamp - 1))


class _Backend(PyEVMBackend):  # type: ignore[misc]
    """eth-tester on our own database and chain id, with none of its well-known keys."""

    def __init__(self, genesis: Genesis, snapshot: Snapshot) -> None:
        kind: Any = MiningChain.configure(chain_id=genesis.chain_id, vm_configuration=((0, _SameSecondVM),))
        self.account_keys = ()
        if snapshot.empty:
            # The chain id is in the first block, so that every later hash depends on it.
            header = {"timestamp": genesis.time, "gas_limit": GAS_LIMIT, "extra_data": genesis.chain_id.to_bytes(8)}
            state = {
                from_hex(address): {"balance": balance, "nonce": 0, "code": b"", "storage": {}}
                for address, balance in genesis.balances.items()
            }
            kind.from_genesis(AtomicDB(snapshot), self.generate_genesis_params(header), state)
            snapshot.commit()
        self.chain = kind(AtomicDB(snapshot))


class EmbeddedChain:
    """A durable single-node chain on py-evm. Callers hold `lock`."""

    def __init__(self, journal: Journal, snapshot: Snapshot, writable: bool, before: int | None = None) -> None:
        genesis = journal.genesis()
        self.lock = threading.Lock()
        self.chain_id = genesis.chain_id
        self.snapshot = snapshot
        self.torn = journal.torn
        self.backend = _Backend(genesis, snapshot)
        self._journal = journal
        self._writable = writable
        self.catch_up(before)

    @staticmethod
    def create(folder: Path, funded: Iterable[str]) -> None:
        """Starts a chain in a folder, with these accounts funded. It does nothing where there is one already."""
        journal = _journal(folder)
        if not journal.exists:
            balances = {address.lower(): GENESIS_BALANCE for address in funded}
            if not balances:
                raise BadInput(f"{folder} holds no chain yet; name the account to fund with --owner")
            chain_id = 2**32 + secrets.randbelow(2**48)
            journal.start(Genesis(chain_id=chain_id, time=int(time.time()), balances=balances))

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator[Self]:
        """Opens a folder's chain for mining, and keeps every other writer out."""
        with exclusive(folder), _snapshot_errors(folder):
            journal, snapshot = _journal(folder), Snapshot(folder / "snapshot.sqlite")
            try:
                chain = cls(journal, snapshot, writable=True)
                journal.drop_torn_line()
                yield chain
            finally:
                snapshot.close()

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A copy of the chain as it stands, even while another process mines it."""
        with _snapshot_errors(folder):
            return cls(_journal(folder), Snapshot.view_of(folder / "snapshot.sqlite"), writable=False)

    @classmethod
    def replay(cls, folder: Path, before: int | None = None) -> Self:
        """Runs every transaction in the journal again, and trusts neither snapshot nor event index."""
        return cls(_journal(folder), Snapshot(), writable=False, before=before)

    def check_snapshot(self, folder: Path) -> None:
        """Raises `WrongSnapshot` unless `read(folder)` gives the state, receipts and logs of this replayed chain.

        A snapshot that is behind or missing is first brought up to date, in memory, as it is for a query. On a live
        run this chain reads on to the same block.
        """
        self.catch_up()
        try:
            view = self.read(folder)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            # The journal has just been replayed, and py-evm has no one error for a state that was edited.
            raise WrongSnapshot(folder, f"reading it gives {type(error).__name__}: {error}") from None
        with closing(view.snapshot), _snapshot_errors(folder):
            self.catch_up(before=view.head.block_number + 1)
            part = self.snapshot.difference(view.snapshot)
        if part:
            raise WrongSnapshot(folder, f"they differ in the {part}")

    @property
    def head(self) -> BlockHeaderAPI:
        """The latest block's header."""
        header: BlockHeaderAPI = self.backend.chain.get_canonical_head()
        return header

    def pending(self, now: int | None = None) -> BlockHeaderAPI:
        """The next block's header. The clock counts running time: it stands still while the chain is stopped."""
        now = int(time.monotonic() + self._clock_offset) if now is None else now
        header: BlockHeaderAPI = self.backend.chain.create_header_from_parent(self.head, gas_limit=GAS_LIMIT)
        return header.copy(timestamp=now)

    def submit(self, raw: bytes) -> bytes:
        """Mines a transaction. One that reverts is refused and costs nothing, so a sender needs no estimate."""
        if not self._writable:
            raise Refused("this copy of the chain is read-only")
        try:
            block, (computation,) = self._mine([raw], self.pending().copy(extra_data=secrets.token_bytes(32)))
            if computation.is_error and isinstance(computation.error, OutOfGas):
                raise Refused("insufficient funds or gas: the transaction ran out of gas")
            if computation.is_error:
                raise ExecutionReverted(computation.output)
            mined_at, extra_data = block.header.timestamp, to_hex(block.header.extra_data)
            self._journal.append(
                Block(time=mined_at, transactions=[to_hex(raw)], hash=to_hex(block.hash), extra_data=extra_data)
            )
        except BaseException:
            self.snapshot.rollback()
            self.backend.chain.header = self.pending()
            raise
        self.snapshot.commit()
        return block.transactions[0].hash

    def simulate(
        self, header: BlockHeaderAPI, sender: bytes, to: bytes, value: int, data: bytes
    ) -> tuple[ComputationAPI, int]:
        """Runs a call free of charge, and keeps nothing. Gives the gas that it used before any refund."""
        vm = self.backend.chain.get_vm(header.copy(base_fee_per_gas=0))
        nonce = vm.state.get_nonce(sender)
        unsigned = vm.create_unsigned_transaction(
            nonce=nonce, gas_price=0, gas=GAS_LIMIT, to=to, value=value, data=data
        )
        try:
            computation = vm.state.apply_transaction(SpoofTransaction(unsigned, from_=Address(sender)))
        except ValidationError as error:
            raise Refused(str(error)) from None
        return computation, GAS_LIMIT - computation.get_gas_remaining()

    def catch_up(self, before: int | None = None) -> None:
        """Runs the blocks that the journal has gained."""
        known = self.head
        reached = 0
        for reached, line in self._journal.blocks(known.block_number, before):
            try:
                mined = known if reached == known.block_number else self._replay(line)
            except Refused as error:
                raise BrokenJournal(reached, str(error)) from None
            if to_hex(mined.hash) != line.hash:
                raise BrokenJournal(reached, "its transactions do not give the block hash that it records")
            self.snapshot.commit()
        if reached < known.block_number:
            raise BrokenJournal(known.block_number, "it ends before the snapshot does")
        self._clock_offset = self.head.timestamp - time.monotonic()

    def _replay(self, line: Block) -> BlockHeaderAPI:
        header = self.pending(line.time).copy(extra_data=from_hex(line.extra_data or ""))
        block, _ = self._mine([from_hex(raw) for raw in line.transactions], header)
        return block.header

    def _mine(self, raws: list[bytes], header: BlockHeaderAPI) -> tuple[BlockAPI, tuple[ComputationAPI, ...]]:
        chain = self.backend.chain
        chain.header = header
        try:
            result, receipts, computations = chain.mine_all([self._decode(raw) for raw in raws])
        except (ValidationError, PyEVMError, BadSignature, rlp.RLPException, NotImplementedError) as error:
            raise Refused(f"invalid transaction: {error}") from None
        block: BlockAPI = result.imported_block
        for index in range(len(raws)):
            self.snapshot.index(receipt_json(block, receipts, index))
        return block, computations

    def _decode(self, raw: bytes) -> SignedTransactionAPI:
        if not raw or 2 < raw[0] < 0xC0:
            raise Refused("invalid transaction: only types 0, 1 and 2 are served")
        transaction: SignedTransactionAPI = _SameSecondVM.get_transaction_builder().decode(raw)
        if transaction.chain_id != self.chain_id:
            raise Refused(f"invalid transaction: it must be signed for chain id {self.chain_id}")
        return transaction


def _journal(folder: Path) -> Journal:
    return Journal(folder / "journal.jsonl")


@contextmanager
def _snapshot_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) and _nearly_full(folder):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None
        raise Failure(
            f"cannot use {folder / 'snapshot.sqlite'}: {error}; once it is deleted, the journal rebuilds it"
        ) from None


def _nearly_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < 2**20
