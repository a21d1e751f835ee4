"""The decoders that read by byte offset give what eth-abi gives for the compiled ABI."""

import numpy as np
import pytest
from eth_abi import encode
from eth_abi.tools import get_abi_strategy
from eth_utils.abi import collapse_if_tuple, event_abi_to_log_topic, get_abi_input_types
from eth_utils.crypto import keccak
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger.contracts import events
from fedledger.contracts.abi_types import ChainAmendment, ChainTerms, Hashes, Member, Outcome, RoundData
from fedledger.contracts.federation import abi
from fedledger.protocol.agreement import Policy
from fedledger.protocol.document import NO_HASH, to_hex
from fedledger.protocol.round_record import Entry


def decoded(name, data):
    """Draws an event's fields, and returns them with what the project's own decoder makes of their encoding."""
    event = abi("event")[name]
    fields = {field["name"]: data.draw(get_abi_strategy(collapse_if_tuple(field))) for field in event["inputs"]}
    types, values = get_abi_input_types(event), list(fields.values())
    indexed = sum(field["indexed"] for field in event["inputs"])
    _, read = events._declared()[to_hex(event_abi_to_log_topic(event))]
    return fields, read(encode(types[:indexed], values[:indexed]), encode(types[indexed:], values[indexed:]))


@settings(max_examples=10)
@given(st.data())
def test_an_opened_round_is_read_as_the_abi_encodes_it(data):
    fields, read = decoded("RoundOpened", data)
    del fields["modelHash"]
    assert read == fields | {"seeds": list(fields["seeds"]), "selected": list(fields["selected"])}


@settings(max_examples=10)
@given(st.data())
def test_a_finalised_round_is_read_as_the_abi_encodes_it(data):
    fields, read = decoded("RoundFinalised", data)
    assert read["round"] == fields["round"]
    assert tuple(read["outcome"].values()) == fields["outcome"]
    assert np.frombuffer(read["entries"], events.entry_dtype()).tolist() == list(fields["entries"])


def test_every_event_has_its_indexed_fields_first():
    for event in abi("event").values():
        indexed = [field["indexed"] for field in event["inputs"]]
        assert indexed == sorted(indexed, reverse=True), event["name"]


@pytest.mark.parametrize(
    ("names", "struct"),
    [
        (ChainTerms._fields, abi("function")["terms"]["outputs"][0]),
        (Policy.model_fields, abi("function")["policy"]["outputs"][0]),
        (("account", *Member._fields[1:]), abi("function")["members"]["outputs"][0]),
        (Hashes.model_fields, abi("event")["Agreed"]["inputs"][0]),
        (ChainAmendment.model_fields, abi("event")["AmendmentProposed"]["inputs"][1]),
        (Outcome.model_fields, abi("event")["RoundFinalised"]["inputs"][1]),
        (Entry.model_fields, abi("event")["RoundFinalised"]["inputs"][2]),
    ],
)
def test_python_lists_a_structs_fields_in_soliditys_order(names, struct):
    assert [name.replace("_", "") for name in names] == [field["name"].lower() for field in struct["components"]]


def test_a_rounds_digest_encodes_the_types_that_the_referee_takes():
    hashes = dict.fromkeys(("aggregate_root", "model_hash", "record_hash", "evidence_root"), NO_HASH)
    outcome = Outcome(round=1, kernel=1, parameter=2, epsilon=3, **hashes)
    data = RoundData(NO_HASH, outcome, [Entry(node=4, part=4, weight=5, clip=6, root=NO_HASH)])
    fields = abi("function")["receiptIgnored"]["inputs"][1]["components"]
    assert data.digest == keccak(encode([collapse_if_tuple(field) for field in fields], data.struct))
