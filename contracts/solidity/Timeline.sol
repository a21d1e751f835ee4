// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Roles} from "./Roles.sol";

/// @notice Which rounds stand, and which can still be challenged. Overturning a round cuts the line of models back
/// to before it, and so voids every later round at a fixed cost. Round numbers are never used again.
abstract contract Timeline is Roles {
    struct Round {
        bytes32 digest;
        bytes32 modelHash;
        address aggregator;
        uint48 finalisedAt;
        uint16 depth;
        uint32 impeaching;
    }

    /// @dev Declared first, to share a slot that is already in use.
    uint16 internal _depth;
    /// @dev Round 0 holds the starting model.
    mapping(uint16 round => Round) internal _rounds;
    /// @dev The standing rounds, in order, up to `_depth`.
    uint16[65536] internal _line;

    event Approved(address indexed auditor, uint16 round);

    error NoSuchRound();

    /// @notice An auditor's word that it has replayed every standing round up to this one.
    function approve(uint16 round) external {
        uint256 seat = _callingAuditor();
        require(_stands(round), NoSuchRound());
        _seats[seat].approved = round;
        emit Approved(msg.sender, round);
    }

    /// @notice Binds a round's previous model, outcome and entries, for a contract to open.
    function digests(uint16 round) external view returns (bytes32) {
        return _rounds[round].digest;
    }

    function modelHash() public view returns (bytes32) {
        return _rounds[_line[_depth]].modelHash;
    }

    function challengeable(uint16 round) public view returns (bool) {
        return _stands(round) && !_windowClosed(round, _rounds[round].finalisedAt);
    }

    function _stands(uint16 round) internal view returns (bool) {
        uint16 depth = _rounds[round].depth;
        return depth != 0 && depth <= _depth && _line[depth] == round;
    }

    function _windowClosed(uint16 round, uint256 since) internal view returns (bool) {
        return block.timestamp >= since + _terms.challengeSeconds
            || (_terms.auditorsCloseWindows && _approvals(round) == _seats.length);
    }

    function _approved(uint16 round) internal view returns (bool) {
        return 2 * _approvals(round) > _seats.length;
    }

    function _waited(uint256 since) internal view returns (bool) {
        return block.timestamp >= since + _terms.waitSeconds;
    }

    function _approvals(uint16 round) private view returns (uint256 count) {
        uint256 seats = _seats.length;
        for (uint256 seat; seat < seats; ++seat) {
            if (_seats[seat].approved >= round) ++count;
        }
    }
}
