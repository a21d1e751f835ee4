"""A kit: the folder that `provision` writes for one party, and in which `start` runs that party."""

from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedledger.config.loading import read_settings
from fedledger.errors import BadInput
from fedledger.protocol.document import Document
from fedledger.storage.atomic import write_durably

SETTINGS = "kit.toml"


class KitRole(StrEnum):
    """Which party a kit runs."""

    OWNER = "owner"
    AGGREGATOR = "aggregator"
    AUDITOR = "auditor"
    SITE = "site"


class KitSettings(Document):
    """`kit.toml`. Its holder may edit it, and none of it is part of the agreed terms."""

    format: Literal[1] = Field(default=1, description="use the release of fedledger that wrote this kit")
    role: KitRole = Field(description="restore the role that provision wrote")
    name: str = Field(description="restore the name that provision wrote")
    index: int | None = Field(default=None, ge=0, description="restore the site's position in [[sites]]")
    config: str = Field(description="use the path of federation.toml, counted from the kit")
    data: str | None = Field(default=None, description="use the path of this site's data, in quotes")
    relay: bool = Field(default=False, description="use true for the aggregator to post this site's commitments")
    owner: str = Field(description="restore the owner's URL, with its certificate")
    chain: str | None = Field(default=None, description="use the URL of any node of the outside chain")
    confirmations: int = Field(default=0, ge=0, description="use a whole number of blocks")
    gas_money: float = Field(default=0, ge=0, description="use an amount in ether")
    sponsor: bool = Field(default=False, description="use true or false")
    listen: str = Field(default="127.0.0.1", description="use the address to listen on, such as 0.0.0.0")
    port: int = Field(default=0, ge=0, le=65535, description="use the port to listen on")
    url: str | None = Field(default=None, description="use the URL at which the other parties reach this one")
    store: str | None = Field(default=None, description="use a URL such as s3://BUCKET/PREFIX")


class Kit:
    """The paths of one kit. `private` holds its secrets, and `home` what its service keeps between rounds."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).resolve()
        self.project = self.path / "project"
        self.chain = self.path / "chain"
        self.federation = self.path / "federation"
        self.model = self.path / "model.safetensors"
        self.report = self.path / "report.html"
        self.certificate = self.path / "certificate.pem"
        self.private = self.path / "private"
        self.token = self.private / "token"
        self.keystore = self.private / "key.json"
        self.password = self.private / "password"
        self.tls_key = self.private / "tls.pem"
        self.home = self.private / "home"
        self.status = self.private / "status.json"
        self._contract = self.path / "contract.txt"

    @property
    def exists(self) -> bool:
        """Whether the folder is a kit."""
        return (self.path / SETTINGS).is_file()

    @cached_property
    def settings(self) -> KitSettings:
        """The kit's `kit.toml`."""
        if not self.exists:
            raise BadInput(f"{self.path} has no {SETTINGS}; name one party's folder among those that provision wrote")
        return read_settings(self.path / SETTINGS, KitSettings)

    @property
    def config(self) -> Path:
        """The party's copy of `federation.toml`."""
        return self.path / self.settings.config

    @property
    def data(self) -> Path | None:
        """The site's own data, which its task gets as `node.data`."""
        return self.path / Path(self.settings.data).expanduser() if self.settings.data else None

    @property
    def chain_url(self) -> str:
        """The outside chain's URL, or that of the chain which the owner hosts."""
        return self.settings.chain or self.settings.owner

    @property
    def contract(self) -> str | None:
        """The federation's address, once the party has enrolled or, for the owner, deployed it."""
        return self._contract.read_text("utf-8").strip() if self._contract.is_file() else None

    def enrolled_contract(self) -> str:
        """The federation's address, or `BadInput` if the party has not got that far."""
        contract = self.contract
        if contract is None:
            raise BadInput(f"{self.path} has not enrolled yet; run `fedledger start` on it, and see `fedledger status`")
        return contract

    def keep_contract(self, address: str) -> None:
        """Records the federation's address."""
        write_durably(self._contract, f"{address}\n".encode())
