// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {MerkleProof} from "@openzeppelin/contracts/utils/cryptography/MerkleProof.sol";
import {Opening} from "./Types.sol";

/// @notice Checks leaves of the SHA-256 Merkle trees that commit to updates, models and evidence.
library Trees {
    error NotInTree();

    function requireLeaf(bytes32 root, uint32 index, bytes memory content, bytes32[] calldata proof) internal view {
        bytes32 leaf = sha256(abi.encodePacked(uint8(0), index, content));
        require(MerkleProof.verifyCalldata(proof, root, leaf, _pair), NotInTree());
    }

    /// @dev The binding makes a root worthless in any other federation, round or node's name.
    function requireChunk(address federation, uint32 round, uint32 node, bytes32 root, Opening calldata opening)
        internal
        view
    {
        bytes32 binding = sha256(abi.encodePacked(block.chainid, federation, round, node));
        requireLeaf(root, opening.index, abi.encodePacked(binding, opening.salt, opening.payload), opening.proof);
    }

    /// @notice One coordinate of an update's chunk: an exponent byte, then little-endian 16-bit values.
    function coordinate(bytes calldata payload, uint256 offset) internal pure returns (int16 value, int8 exponent) {
        uint256 start = 1 + 2 * offset;
        return (int16(uint16(uint8(payload[start + 1])) << 8 | uint8(payload[start])), int8(uint8(payload[0])));
    }

    function _pair(bytes32 a, bytes32 b) private pure returns (bytes32) {
        return sha256(a < b ? abi.encodePacked(uint8(1), a, b) : abi.encodePacked(uint8(1), b, a));
    }
}
