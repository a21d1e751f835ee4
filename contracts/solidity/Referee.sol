// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Kernels} from "./libraries/Kernels.sol";
import {Messages} from "./libraries/Messages.sol";
import {Steps} from "./libraries/Steps.sol";
import {MerkleProofs} from "./libraries/MerkleProofs.sol";
import "./Types.sol";

/// @notice The fraud proof verifier. It recomputes one coordinate of a round, and holds and changes nothing. A
/// malformed proof reverts; a sound one that shows the round to be right returns false.
contract Referee {
    /// @notice What a fraud proof is judged against. The caller supplies it, never the challenger.
    struct Record {
        address federation;
        address aggregator;
        bytes32 digest;
    }

    /// @dev A model's chunk starts with its role, its kind of number and that number's width.
    uint256 private constant KIND_BYTES = 3;
    uint32 private constant UNCLIPPED = 1 << 15;

    error NotThatRound();
    error NotProvable();
    error ChunksDiffer();
    error NotTheAggregatorsReceipt();

    /// @notice Whether one coordinate of the aggregate is wrong, recomputed from the same chunk of each update that has
    /// weight.
    /// @dev Requires the round's own data, a kernel that can be recomputed, and a Merkle proof for each chunk.
    function wrongAggregate(Record calldata record, RoundData calldata data, Challenge calldata challenge)
        external
        view
        returns (bool)
    {
        (int256 value, int256 exponent) = _aggregate(record, data, challenge);
        Outcome calldata outcome = data.outcome;
        if (outcome.kernel == Kernel.Skipped) return value != 0;
        require(outcome.kernel != Kernel.Custom, NotProvable());
        bool parameter = challenge.model.payload[0] == "p";
        Kernels.Term[] memory terms = _terms(record.federation, data, challenge, parameter);
        (int256 expected, int256 expectedExponent) = !parameter
            ? Kernels.trimmedMean(terms, (terms.length - 1) / 2)
            : outcome.kernel == Kernel.TrimmedSum
                ? Kernels.trimmedMean(terms, outcome.parameter)
                : outcome.kernel == Kernel.SignVote ? Kernels.signVote(terms, outcome.parameter) : Kernels.weightedMean(terms);
        return value != expected || exponent != expectedExponent;
    }

    /// @notice Whether one coordinate of the next model is wrong, recomputed from the previous one and the aggregate.
    /// @dev Requires the round's own data, a kernel whose chunks may be opened, and a Merkle proof for each chunk.
    function wrongStep(Record calldata record, RoundData calldata data, Challenge calldata challenge)
        external
        view
        returns (bool)
    {
        (int256 value, int256 exponent) = _aggregate(record, data, challenge);
        (bytes calldata before, Opening calldata next) = (challenge.model.payload, challenge.others[0]);
        _requireOpen(data.outcome.modelHash, next, challenge);
        uint256 width = uint8(before[2]);
        uint256 old = MerkleProofs.word(before[KIND_BYTES:], challenge.offset, width);
        uint256 expected = before[1] == "f" ? Steps.float(old, width, value, exponent) : Steps.integer(old, width, value, exponent);
        if (before[1] == "b") expected &= 1;
        if (before[0] == "v" && before[1] == "f") expected = Steps.notNegative(expected, width);
        return expected != MerkleProofs.word(next.payload[KIND_BYTES:], challenge.offset, width);
    }

    /// @notice Whether the aggregator signed a receipt for an update that its round leaves out or calls missing.
    /// @dev Requires the round's own data, and that aggregator's signature.
    function receiptIgnored(
        Record calldata record,
        RoundData calldata data,
        uint32 node,
        bytes32 root,
        Signature calldata receipt
    ) external view returns (bool) {
        _requireRound(record, data);
        address signer = Messages.receiver(Messages.domain(record.federation), data.outcome.round, node, root, receipt);
        require(signer == record.aggregator, NotTheAggregatorsReceipt());
        for (uint256 i; i < data.entries.length; ++i) {
            // A node that put another commitment on chain has itself to blame.
            if (data.entries[i].node == node) return data.entries[i].root == root && data.entries[i].part == Part.Missing;
        }
        return true;
    }

    /// @notice Proves one coordinate of a committed update: it is `value * 2 ** exponent`.
    function openChunk(address federation, uint32 round, uint32 node, bytes32 root, Opening calldata opening, uint256 offset)
        public
        view
        returns (int16 value, int8 exponent)
    {
        MerkleProofs.requireChunk(federation, round, node, root, opening);
        return (int16(uint16(MerkleProofs.word(opening.payload[1:], offset, 2))), int8(uint8(opening.payload[0])));
    }

    function _aggregate(Record calldata record, RoundData calldata data, Challenge calldata challenge)
        private
        view
        returns (int256 value, int256 exponent)
    {
        _requireRound(record, data);
        require(data.outcome.kernel != Kernel.NoisySum && data.outcome.kernel <= Kernel.Custom, NotProvable());
        _requireOpen(data.previousModel, challenge.model, challenge);
        _requireOpen(data.outcome.aggregateRoot, challenge.aggregate, challenge);
        bytes calldata payload = challenge.aggregate.payload;
        return (int32(uint32(MerkleProofs.word(payload[1:], challenge.offset, 4))), int8(uint8(payload[0])));
    }

    /// @dev Buffers are never clipped.
    function _terms(address federation, RoundData calldata data, Challenge calldata challenge, bool clipped)
        private
        view
        returns (Kernels.Term[] memory terms)
    {
        terms = new Kernels.Term[](challenge.others.length);
        uint256 opened = 0;
        for (uint256 i; i < data.entries.length; ++i) {
            Entry calldata entry = data.entries[i];
            if (entry.weight == 0) continue;
            Opening calldata opening = challenge.others[opened];
            require(opening.index == challenge.model.index, ChunksDiffer());
            (int256 value, int256 exponent) =
                openChunk(federation, data.outcome.round, entry.node, entry.root, opening, challenge.offset);
            int256 clip = int256(uint256(clipped ? entry.clip : UNCLIPPED));
            terms[opened++] = Kernels.Term(value * (clip & 0xffff), exponent - (clip >> 16), int256(uint256(entry.weight)));
        }
        require(opened == terms.length, ChunksDiffer());
    }

    function _requireOpen(bytes32 root, Opening calldata opening, Challenge calldata challenge) private view {
        require(opening.index == challenge.model.index, ChunksDiffer());
        MerkleProofs.requireLeaf(root, opening.index, opening.payload, opening.proof);
    }

    function _requireRound(Record calldata record, RoundData calldata data) private pure {
        require(keccak256(abi.encode(data.previousModel, data.outcome, data.entries)) == record.digest, NotThatRound());
    }
}
