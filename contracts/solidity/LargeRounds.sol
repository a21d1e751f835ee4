// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Address} from "@openzeppelin/contracts/utils/Address.sol";
import {Messages} from "./libraries/Messages.sol";
import {Rounds} from "./Rounds.sol";
import "./Types.sol";

/// @notice Finalises a round that is too large for one transaction. The commitments are relayed in batches first.
/// The entries then follow without signatures or padding, and the round has the same digest and event as any other.
abstract contract LargeRounds is Rounds {
    /// @dev Node 4, part 1, weight 2, clip 4 and root 32, each big-endian.
    uint256 private constant PACKED_ENTRY_BYTES = 43;

    /// @notice Records commitments that nodes have signed, as if they had sent them.
    /// @dev Requires the open round, and each node's own signature. Emits `Committed` for each.
    function relay(uint16 round, uint32[] calldata nodes, bytes32[] calldata roots, Signature[] calldata signatures)
        external
        onlyAggregator
        counted
    {
        _requirePhase(Phase.Open, round);
        bytes32 domain = Messages.domain(address(this));
        for (uint256 i; i < nodes.length; ++i) {
            address signer = Messages.committer(domain, round, roots[i], signatures[i]);
            require(signer == _members[nodes[i]].account, EntriesDifferFromCommitments());
            _commit(round, nodes[i], roots[i]);
        }
    }

    /// @notice Finalises a round from packed entries, whose commitments are all on chain.
    /// @dev Requires and emits what `finalise` does.
    function finalisePacked(Outcome calldata outcome, bytes calldata packed, Evidence[] calldata evidence)
        external
        onlyAggregator
    {
        Entry[] memory entries = new Entry[](packed.length / PACKED_ENTRY_BYTES);
        for (uint256 i; i < entries.length; ++i) {
            bytes calldata one = packed[i * PACKED_ENTRY_BYTES:];
            uint88 head = uint88(bytes11(one));
            Entry memory entry = entries[i];
            (entry.node, entry.part) = (uint32(head >> 56), Part(uint8(head >> 48)));
            (entry.weight, entry.clip, entry.root) = (uint16(head >> 32), uint32(head), bytes32(one[11:]));
        }
        bytes memory call = abi.encodeCall(this.finalise, (outcome, entries, new Signature[](0), evidence));
        Address.functionDelegateCall(address(this), call);
    }
}
