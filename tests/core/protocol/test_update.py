import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedledger.crypto.eip712 import Domain
from fedledger.errors import Malformed
from fedledger.protocol.model_file import decode_weights, encode_weights, same_bits
from fedledger.protocol.submission import Slot, Submission, submission_size
from fedledger.protocol.update import Diverged, Update

from support.arrays import floats, layout_of
from support.chain import NODES

LAYOUT = layout_of(600, 1, 0, 3)
SLOT = Slot(Domain(5, "0x" + "11" * 20), round=2, node=0)
UPDATE = Update.quantise(LAYOUT, np.random.default_rng(0).normal(size=LAYOUT.size))
DATA = Submission.sign(LAYOUT, SLOT, UPDATE, NODES[0]).encode()


@given(arrays(np.float32, LAYOUT.size, elements=st.floats(-(2.0**78), 2.0**78, width=32)))
def test_any_change_keeps_14_bits_of_its_chunks_largest_value(change):
    update = Update.quantise(LAYOUT, change)
    update.check(LAYOUT)
    peaks = LAYOUT.spread(np.maximum.reduceat(np.abs(change), LAYOUT.starts[:-1])).astype(float)
    assert (np.abs(floats(update, LAYOUT) - change) <= np.maximum(peaks / 2**14, 2.0**-100)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
def test_a_diverged_change_is_refused(value):
    with pytest.raises(Diverged):
        Update.quantise(LAYOUT, np.where(np.arange(LAYOUT.size) == 77, value, 1).astype(np.float32))


@pytest.mark.parametrize("update", [UPDATE, None])
def test_an_answer_survives_its_encoding(update):
    submission = Submission.sign(LAYOUT, SLOT, update, NODES[0])
    decoded = Submission.decode(LAYOUT, SLOT, submission.encode(), NODES[0].address)
    assert (decoded.root, decoded.encode()) == (submission.root, submission.encode())


def test_every_byte_of_an_answer_is_bound():
    for place in range(len(DATA)):
        changed = DATA[:place] + bytes([DATA[place] ^ 1]) + DATA[place + 1 :]
        with pytest.raises(Malformed):
            Submission.decode(LAYOUT, SLOT, changed, NODES[0].address)


@given(st.integers(0, len(DATA) - 1), st.binary(max_size=40))
def test_a_cut_or_padded_answer_is_refused(length, payload):
    data = DATA[:length] + payload
    if data != DATA:
        with pytest.raises(Malformed):
            Submission.decode(LAYOUT, SLOT, data, NODES[0].address)


@pytest.mark.parametrize(
    "slot",
    [
        Slot(SLOT.domain, 3, 0),
        Slot(SLOT.domain, 2, 1),
        Slot(Domain(6, SLOT.domain.contract), 2, 0),
        Slot(Domain(5, "0x" + "22" * 20), 2, 0),
    ],
)
def test_an_answer_is_worthless_in_another_slot(slot):
    with pytest.raises(Malformed):
        Submission.decode(LAYOUT, slot, DATA, NODES[0].address)


def test_a_loose_scale_is_refused_although_signed():
    loose = Submission.sign(LAYOUT, SLOT, Update(UPDATE.values // 4, UPDATE.exponents + 2), NODES[0])
    with pytest.raises(Malformed, match="chunk 0"):
        Submission.decode(LAYOUT, SLOT, loose.encode(), NODES[0].address)


def test_salts_hide_equal_updates_and_differ_by_chunk():
    first, second = (Submission.sign(LAYOUT, SLOT, UPDATE, NODES[0]) for _ in range(2))
    assert first.root != second.root
    assert len({first.open(LAYOUT, index).salt for index in range(LAYOUT.chunks)}) == LAYOUT.chunks


def test_an_answer_is_about_half_the_size_of_floats():
    assert submission_size(layout_of(80_202)) / (4 * 80_202) < 0.502


def test_arrays_of_any_strides_are_stored_as_they_read():
    arrays = {
        "turned": np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1),
        "spaced": np.arange(9)[::2],
        "one": np.array(1),
    }
    assert same_bits(decode_weights(encode_weights(arrays)), arrays)
