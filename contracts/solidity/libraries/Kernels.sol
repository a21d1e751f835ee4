// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Arrays} from "@openzeppelin/contracts/utils/Arrays.sol";
import {SignedMath} from "@openzeppelin/contracts/utils/math/SignedMath.sol";

/// @notice One coordinate of an aggregate, as `fedledger.kernels` computes it: `value * 2 ** exponent`.
library Kernels {
    /// @dev One clipped coordinate: `product * 2 ** (exponent - 15)`.
    struct Term {
        int256 product;
        int256 exponent;
        int256 weight;
    }

    int256 private constant MIN_EXPONENT = -100;
    int256 private constant MAX_VALUE = 32767;
    int256 private constant GUARD_BITS = 15;
    /// @dev Lifts signed values above zero, since OpenZeppelin sorts only unsigned ones.
    int256 private constant LIFT = 2 ** 32;

    /// @notice FedAvg's weighted mean.
    function weightedMean(Term[] memory terms) internal pure returns (int256 value, int256 exponent) {
        (int256 top, int256 weights) = (MIN_EXPONENT, int256(0));
        for (uint256 i; i < terms.length; ++i) {
            top = SignedMath.max(top, terms[i].exponent);
        }
        for (uint256 i; i < terms.length; ++i) {
            value += _shifted(terms[i].product, top - terms[i].exponent) * terms[i].weight;
            weights += terms[i].weight;
        }
        return (value / weights, top - GUARD_BITS);
    }

    /// @notice The mean without the `trim` largest and smallest terms. The median is its extreme case.
    function trimmedMean(Term[] memory terms, uint256 trim) internal pure returns (int256 value, int256 exponent) {
        uint256 count = terms.length;
        uint256[] memory sorted = new uint256[](count);
        for (uint256 i; i < count; ++i) {
            sorted[i] = _lifted(terms[i].exponent, i);
        }
        int256 common = SignedMath.max(_lowered(Arrays.sort(sorted)[count - 1 - trim]), MIN_EXPONENT);
        for (uint256 i; i < count; ++i) {
            (int256 product, int256 shift) = (terms[i].product, common + 15 - terms[i].exponent);
            int256 aligned = shift < 0 ? _sign(product) * MAX_VALUE : _shifted(product, shift);
            sorted[i] = _lifted(SignedMath.max(-MAX_VALUE, SignedMath.min(MAX_VALUE, aligned)), i);
        }
        sorted = Arrays.sort(sorted);
        for (uint256 i = trim; i < count - trim; ++i) {
            value += _lowered(sorted[i]);
        }
        return (value * 2 ** 15 / int256(count - 2 * trim), common - GUARD_BITS);
    }

    /// @notice The sign of the weighted majority of signs.
    function signVote(Term[] memory terms, uint256 stepBits) internal pure returns (int256 value, int256 exponent) {
        for (uint256 i; i < terms.length; ++i) {
            value += _sign(terms[i].product) * terms[i].weight;
        }
        return (_sign(value), -int256(stepBits));
    }

    /// @dev Truncates towards zero, which `>>` would not.
    function _shifted(int256 value, int256 bits) private pure returns (int256) {
        return bits > 62 ? int256(0) : value / int256(1 << uint256(bits));
    }

    function _sign(int256 value) private pure returns (int256) {
        return value > 0 ? int256(1) : value < 0 ? int256(-1) : int256(0);
    }

    /// @dev The low bits scatter equal values, on which a quicksort would otherwise recurse as deep as they are many.
    function _lifted(int256 value, uint256 place) private pure returns (uint256) {
        return uint256(value + LIFT) << 32 | uint32(uint256(keccak256(abi.encode(place))));
    }

    function _lowered(uint256 lifted) private pure returns (int256) {
        return int256(lifted >> 32) - LIFT;
    }
}
