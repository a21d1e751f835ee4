// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Entry, Part, StoredMember} from "../Types.sol";

/// @notice What a round does once for each node. Left to the compiler, these steps make finalising half as long
/// again, and the embedded chain spends over a microsecond on each instruction.
library Entries {
    uint256 private constant ENTRY_BYTES = 5 * 32;

    error MalformedEntry();

    /// @notice What `abi.encode` gives after the array's length. A field that overflows its type is refused, since
    /// no challenger could encode it again to open the round's digest.
    function encoded(Entry[] calldata entries) internal pure returns (bytes memory) {
        bytes calldata words;
        uint256 excess;
        uint256 lastPart = uint256(type(Part).max);
        assembly ("memory-safe") {
            words.offset := entries.offset
            words.length := mul(entries.length, ENTRY_BYTES)
            let end := add(words.offset, words.length)
            for { let entry := words.offset } lt(entry, end) { entry := add(entry, ENTRY_BYTES) } {
                let nodeAndClip := or(calldataload(entry), calldataload(add(entry, 96)))
                let part := calldataload(add(entry, 32))
                let weight := calldataload(add(entry, 64))
                excess := or(excess, or(or(shr(32, nodeAndClip), shr(16, weight)), gt(part, lastPart)))
            }
        }
        require(excess == 0, MalformedEntry());
        return words;
    }

    /// @notice Unchecked: `index` must be in range, and the entries must pass `encoded`.
    function read(Entry[] calldata entries, uint256 index)
        internal
        pure
        returns (uint256 node, uint256 part, bytes32 root)
    {
        assembly ("memory-safe") {
            let entry := add(entries.offset, mul(index, ENTRY_BYTES))
            node := calldataload(entry)
            part := calldataload(add(entry, 32))
            root := calldataload(add(entry, 128))
        }
    }

    /// @notice Sets a member's last five fields in one write. Each must fit its type.
    function keep(
        StoredMember storage member,
        uint256 reputation,
        uint256 lastRound,
        uint256 turns,
        uint256 points,
        uint256 period
    ) internal {
        uint256 standing = reputation | lastRound << 16 | turns << 32 | points << 48 | period << 80;
        assembly ("memory-safe") {
            // The account and the status take the slot's lowest 168 bits.
            sstore(member.slot, or(shr(88, shl(88, sload(member.slot))), shl(168, standing)))
        }
    }

    /// @notice Writes a node's reputation and points as one word of `scores`. Unchecked: `index` must be in range.
    function saveScore(bytes memory scores, uint256 index, uint256 node, uint256 reputation, uint256 points)
        internal
        pure
    {
        uint256 word = node << 64 | reputation << 32 | points;
        assembly ("memory-safe") {
            mstore(add(add(scores, 32), shl(5, index)), word)
        }
    }

    /// @notice Reads what `saveScore` wrote.
    function savedScore(bytes calldata scores, uint256 index)
        internal
        pure
        returns (uint32 node, uint16 reputation, uint32 points)
    {
        uint256 word = uint256(bytes32(scores[32 * index:]));
        return (uint32(word >> 64), uint16(word >> 32), uint32(word));
    }
}
