"""The homomorphic sum, and ciphertexts that are crafted to make it give something away."""

import numpy as np
import pytest
from eth_account import Account

from fedledger.auditor.decryptor import reopen_protocol_1
from fedledger.crypto.eip712 import Domain
from fedledger.errors import Malformed
from fedledger.node.secure_aggregation import Encryptor
from fedledger.protocol.channel import REFUSAL
from fedledger.protocol.model_file import pack, unpack
from fedledger.secure_aggregation import homomorphic
from fedledger.secure_aggregation.graph import SecAggGraph
from fedledger.secure_aggregation.stages import SecAggStage
from fedledger.storage.write_ahead_log import WriteAheadLog

from support.ciphertexts import key_revealing

DECRYPTOR_ID, NODE, OTHER = (Account.from_key(bytes([number]) * 32) for number in (1, 2, 3))
CIRCLE = SecAggGraph(Domain(1, DECRYPTOR_ID.address), 1, dict.fromkeys(range(3), NODE.address), b"", 3)
# The label and the MAC.
HEADER = 64


@pytest.fixture(scope="module")
def keys():
    return unpack(homomorphic.new_key())


def encrypt(keys, node, values):
    return homomorphic.encrypt(keys["public"], DECRYPTOR_ID.address, bytes([node]), np.asarray(values))


def open_sum(keys, hidden, size):
    label = homomorphic.label_of(DECRYPTOR_ID.address, homomorphic.name_of(keys["public"]))
    return homomorphic.open_sum(keys["secret"], label, hidden, {node: bytes([node]) for node in hidden}, size)


def vector(keys, serialised, key="public"):
    tenseal = homomorphic.library()
    return tenseal.bfv_vector_from(tenseal.context_from(keys[key]), serialised)


def test_the_sum_is_exact_and_leaves_out_what_it_cannot_read(keys):
    values = np.random.default_rng(0).integers(-(2**31) // 3 + 1, 2**31 // 3, (3, 5000))
    values[:, :2] = 2**31 // 3, -(2**31 // 3)
    hidden = {node: encrypt(keys, node, own) for node, own in enumerate(values)}
    assert max(map(len, hidden.values())) <= homomorphic.largest(5000)
    hidden[3] = encrypt(unpack(homomorphic.new_key()), 3, values[0])
    hidden[4] = encrypt(keys, 4, values[0])[:-9]
    hidden[5] = encrypt(keys, 5, values[0, :4500])
    hidden[6] = hidden[0][:300] + hidden[0][:299:-1]
    nodes, sums = open_sum(keys, hidden, 5000)
    assert nodes == [0, 1, 2]
    assert (sums == values.sum(0)).all()


def test_the_public_key_opens_nothing(keys):
    with pytest.raises(ValueError, match="secret"):
        vector(keys, unpack(encrypt(keys, 0, [1])[HEADER:])["0"]).decrypt()


def test_a_ciphertext_that_decrypts_to_the_secret_key_is_left_out(keys):
    size, sealapi = 4088, homomorphic.library().sealapi
    crafted = key_revealing(keys["public"], size + 8)
    context = homomorphic.library().context_from(keys["secret"]).seal_context().data
    polynomial = sealapi.Plaintext()
    sealapi.BatchEncoder(context).encode(vector(keys, crafted, "secret").decrypt(), polynomial)
    coefficients = {polynomial.data(place) for place in range(polynomial.coeff_count())}
    assert coefficients == {0, 1, homomorphic._PLAIN_MODULUS - 1}, "it is not the ternary key"

    hidden = {node: encrypt(keys, node, [node] * size) for node in range(3)}
    hidden[2] = hidden[2][:HEADER] + pack({"0": crafted})
    nodes, sums = open_sum(keys, hidden, size)
    assert nodes == [0, 1]
    assert set(sums) == {1}


def test_a_copy_of_another_nodes_ciphertext_is_left_out(keys):
    hidden = {node: encrypt(keys, node, [7]) for node in range(2)}
    assert open_sum(keys, hidden | {2: hidden[0]}, 1)[0] == [0, 1]


def test_a_true_plaintext_under_too_much_noise_is_left_out(keys):
    hidden = {node: encrypt(keys, node, [7]) for node in range(32)}
    honest = unpack(hidden[0][HEADER:])["0"]
    noise = homomorphic.library().bfv_vector(homomorphic.library().context_from(keys["public"]), [0] * 9)
    for _ in range(30):
        noise = noise + noise
    noisy = (vector(keys, honest) + noise).serialize()
    assert vector(keys, noisy, "secret").decrypt() == vector(keys, honest, "secret").decrypt()
    hidden[0] = hidden[0][:HEADER] + pack({"0": noisy})
    assert open_sum(keys, hidden, 1)[0] == list(range(1, 32))


def test_a_node_takes_only_a_key_that_the_holder_signed_for_this_round(keys, tmp_path):
    def offered(signer, round):
        name = homomorphic.name_of(keys["public"])
        return CIRCLE.domain.statement(round, "sum key", name).sign(signer) + keys["public"]

    node = Encryptor(CIRCLE, WriteAheadLog(tmp_path), NODE, 0, DECRYPTOR_ID.address)
    assert node.respond(SecAggStage.RECEIVE, offered(OTHER, 1)) == REFUSAL
    assert node.respond(SecAggStage.RECEIVE, offered(DECRYPTOR_ID, 2)) == REFUSAL
    with pytest.raises(Malformed):
        node.hide(np.zeros(1, np.int32))
    assert node.respond(SecAggStage.RECEIVE, offered(DECRYPTOR_ID, 1)) == b""
    assert node.respond(SecAggStage.ABORT, b"") == REFUSAL


def test_a_round_of_protocol_1_is_opened_with_its_one_key_file(keys, tmp_path):
    tenseal, name = homomorphic.library(), homomorphic.name_of(keys["public"])
    context = tenseal.context_from(keys["public"])
    hidden = {node: name + pack({"0": tenseal.bfv_vector(context, [node, -5]).serialize()}) for node in range(3)}
    (tmp_path / "damaged.sum-key").write_bytes(b"no key")
    assert reopen_protocol_1(tmp_path, CIRCLE, hidden, 2) is None
    (tmp_path / "federation.sum-key").write_bytes(pack(keys))
    nodes, sums = reopen_protocol_1(tmp_path, CIRCLE, hidden, 2)
    assert (nodes, sums.tolist()) == ([0, 1, 2], [3, -15])
