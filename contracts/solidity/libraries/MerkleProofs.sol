// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {MerkleProof} from "@openzeppelin/contracts/utils/cryptography/MerkleProof.sol";
import {Opening} from "../Types.sol";

/// @notice Checks leaves of the SHA-256 Merkle trees that commit to updates, models and evidence.
library MerkleProofs {
    error NotInTree();

    /// @notice Reverts unless this content is the tree's leaf at `index`.
    function requireLeaf(bytes32 root, uint32 index, bytes memory content, bytes32[] calldata proof) internal view {
        bytes32 leaf = sha256(abi.encodePacked(uint8(0), index, content));
        require(MerkleProof.verifyCalldata(proof, root, leaf, _pair), NotInTree());
    }

    /// @notice Reverts unless this chunk is in a node's committed update.
    /// @dev The binding makes a root worthless in any other federation, round or node's name.
    function requireChunk(address federation, uint32 round, uint32 node, bytes32 root, Opening calldata opening)
        internal
        view
    {
        bytes32 binding = sha256(abi.encodePacked(block.chainid, federation, round, node));
        requireLeaf(root, opening.index, abi.encodePacked(binding, opening.salt, opening.payload), opening.proof);
    }

    /// @notice The little-endian number at one place in a chunk's values.
    function word(bytes calldata values, uint256 place, uint256 width) internal pure returns (uint256 number) {
        for (uint256 i; i < width; ++i) {
            number |= uint256(uint8(values[place * width + i])) << 8 * i;
        }
    }

    function _pair(bytes32 a, bytes32 b) private pure returns (bytes32) {
        return sha256(a < b ? abi.encodePacked(uint8(1), a, b) : abi.encodePacked(uint8(1), b, a));
    }
}
