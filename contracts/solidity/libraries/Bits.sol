// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

/// @notice Counts bits, in ballots and in the sketches that compare two updates.
library Bits {
    uint256 private constant SKETCH_BYTES = 128;

    error NotTwoSketches();

    /// @notice The share of bits, in thousandths, on which two sketches laid end to end agree.
    function likeness(bytes calldata sketches) internal pure returns (uint16) {
        require(sketches.length == 2 * SKETCH_BYTES, NotTwoSketches());
        uint256 differing = 0;
        for (uint256 start; start < SKETCH_BYTES; start += 32) {
            differing += count(uint256(bytes32(sketches[start:]) ^ bytes32(sketches[SKETCH_BYTES + start:])));
        }
        return uint16(1000 - differing * 1000 / (8 * SKETCH_BYTES));
    }

    /// @notice The number of bits that are set.
    /// @dev Sums neighbouring fields of doubling width; one product then adds the sixteen-bit fields.
    function count(uint256 word) internal pure returns (uint256) {
        unchecked {
            for (uint256 width = 1; width < 16; width *= 2) {
                uint256 mask = type(uint256).max / ((1 << width) + 1);
                word = (word & mask) + (word >> width & mask);
            }
            return word * (type(uint256).max / 0xffff) >> 240;
        }
    }
}
