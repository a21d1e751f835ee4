// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SignedMath} from "@openzeppelin/contracts/utils/math/SignedMath.sol";

/// @notice One coordinate of the step from a model to the next, as `fedledger.kernels.model_step` takes it. Values go in and
/// out as their stored bits.
library Steps {
    error NotFinite();

    /// @notice Adds a change to an integer, modulo its width.
    function integer(uint256 old, uint256 width, int256 value, int256 exponent) internal pure returns (uint256) {
        uint256 size = SignedMath.abs(value);
        size = Math.min(exponent < 0 ? size >> uint256(-exponent) : size << uint256(exponent), 2 ** 62);
        return (value < 0 ? old + 2 ** 64 - size : old + size) % (1 << 8 * width);
    }

    /// @notice Adds a change to a float.
    /// @dev IEEE 754 in 4 or 8 bytes: the change is rounded to the format, then added with one more rounding.
    function float(uint256 old, uint256 width, int256 value, int256 exponent) internal pure returns (uint256) {
        if (value == 0) return old;
        (uint256 fraction, int256 least) = width == 4 ? (uint256(23), int256(-149)) : (uint256(52), int256(-1074));
        uint256 signBit = 1 << 8 * width - 1;
        uint256 field = (old & ~signBit) >> fraction;
        require(field != (signBit >> fraction) - 1, NotFinite());
        int256 own = int256(old % (1 << fraction) | (field == 0 ? 0 : 1 << fraction));
        if (old >= signBit) own = -own;
        int256 ownExponent = least + int256(field == 0 ? 0 : field - 1);

        (value, exponent) = _rounded(value, exponent, fraction, least);
        // Across so wide a gap the smaller term cannot reach the larger one's last bit.
        if (own != 0 && ownExponent - exponent > 128) return old;
        if (own != 0 && exponent - ownExponent <= 128) {
            int256 low = SignedMath.min(exponent, ownExponent);
            int256 sum = (value << uint256(exponent - low)) + (own << uint256(ownExponent - low));
            if (sum == 0) return 0;
            (value, exponent) = _rounded(sum, low, fraction, least);
        }
        // The leading bit adds one to the exponent field, which is just what a normal number needs.
        return (value < 0 ? signBit : 0) | ((uint256(exponent - least) << fraction) + SignedMath.abs(value));
    }

    /// @notice Raises a negative float to zero.
    /// @dev Minus zero and NaN are not below zero, so they stay.
    function notNegative(uint256 bits, uint256 width) internal pure returns (uint256) {
        (uint256 signBit, uint256 infinity) = width == 4 ? (uint256(1 << 31), uint256(0xff << 23)) : (1 << 63, 0x7ff << 52);
        return bits > signBit && bits <= signBit + infinity ? 0 : bits;
    }

    /// @dev To nearest, ties to even, with `fraction` bits below the leading one unless the number is subnormal.
    function _rounded(int256 value, int256 exponent, uint256 fraction, int256 least)
        private
        pure
        returns (int256, int256)
    {
        uint256 size = SignedMath.abs(value);
        int256 excess = SignedMath.max(int256(Math.log2(size)) - int256(fraction), least - exponent);
        if (excess <= 0) {
            size <<= uint256(-excess);
        } else {
            uint256 bits = uint256(excess);
            size = (size + (1 << bits - 1) - 1 + (size >> bits & 1)) >> bits;
        }
        return (value < 0 ? -int256(size) : int256(size), exponent + excess);
    }
}
