"""The base of every JSON document that parties exchange or store."""

import hashlib
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedledger.errors import Malformed

Hash = Annotated[str, Field(pattern=r"^0x[0-9a-f]{64}$")]
Hex = Annotated[str, Field(pattern=r"^0x([0-9a-f]{2})*$")]
NO_HASH = "0x" + "00" * 32


def to_hex(data: bytes) -> str:
    """Returns bytes as lower-case hexadecimal that starts with 0x."""
    return "0x" + bytes(data).hex()


def from_hex(text: str) -> bytes:
    """Reads hexadecimal, with or without 0x."""
    return bytes.fromhex(text.removeprefix("0x"))


def sha256(data: bytes) -> str:
    """Returns the SHA-256 hash of some bytes, in hexadecimal."""
    return to_hex(hashlib.sha256(data).digest())


class Document(BaseModel):
    """An immutable JSON document that takes no unknown field."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    def encode(self) -> bytes:
        """Returns it as JSON."""
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Reads it from JSON, or raises `Malformed`."""
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise Malformed(f"not a valid {cls.__name__} document: {place} {first['msg']}") from None
