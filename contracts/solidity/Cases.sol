// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Bits} from "./Bits.sol";
import {Stakes} from "./Stakes.sol";
import {Offence, Place, Status} from "./Types.sol";

/// @notice A penalty suspends a node and puts its stake in escrow. It goes back unless most auditors confirm.
abstract contract Cases is Stakes {
    enum Ballot {
        Reject,
        Confirm,
        Forfeit
    }

    enum Stage {
        None,
        Open,
        Upheld,
        Forfeited,
        Rejected,
        Expired,
        Readmitted
    }

    /// @dev Each ballot field has one bit for each auditor's seat.
    struct Case {
        Stage stage;
        Status before;
        bool automatic;
        bool warned;
        uint8 seats;
        uint16 round;
        uint64 since;
        uint32 rejecting;
        uint32 confirming;
        uint32 forfeiting;
    }

    uint32 internal _openCases;
    mapping(uint32 node => Case) internal _cases;

    event Penalised(uint32 indexed node, uint16 round, Offence offence);
    event Voted(uint32 indexed node, uint16 round, address auditor, Ballot ballot);
    event CaseMoved(uint32 indexed node, Stage stage);

    error NoSuchCase();
    error StillWaiting();

    /// @notice An auditor may change its ballot for as long as the stake is in escrow.
    function vote(uint32 node, uint16 round, Ballot ballot) external {
        uint256 seat = _callingAuditor();
        Case storage case_ = _cases[node];
        require(_holdings[node].place == Place.Escrow && case_.round == round && seat < case_.seats, NoSuchCase());
        uint32 bit = uint32(1 << seat);
        case_.rejecting = _with(case_.rejecting, bit, ballot == Ballot.Reject);
        case_.confirming = _with(case_.confirming, bit, ballot != Ballot.Reject);
        case_.forfeiting = _with(case_.forfeiting, bit, ballot == Ballot.Forfeit);
        emit Voted(node, round, msg.sender, ballot);

        if (_majority(case_.rejecting, case_.seats)) {
            _dismiss(node, Stage.Rejected);
        } else if (_majority(case_.automatic ? case_.confirming : case_.forfeiting, case_.seats)) {
            _setStage(node, Stage.Forfeited);
            _dropPoints(node);
            _moveStake(node, Place.Pool);
            _setStatus(node, Status.Banned);
        } else if (case_.stage == Stage.Open && _majority(case_.confirming, case_.seats)) {
            _setStage(node, Stage.Upheld);
            _dropPoints(node);
        }
    }

    /// @notice After the waiting time anyone may end an escrow. An upheld case leaves the node suspended.
    function release(uint32 node) external {
        require(_holdings[node].place == Place.Escrow, NoSuchCase());
        require(_waited(_cases[node].since), StillWaiting());
        if (_cases[node].stage == Stage.Open) _dismiss(node, Stage.Expired);
        else _moveStake(node, Place.Staked);
    }

    /// @notice The node must still `join` again, so the owner cannot force it into a repeat that costs its stake.
    function readmit(uint32 node) external onlyOwner {
        require(_cases[node].stage == Stage.Upheld, NoSuchCase());
        _cases[node].warned = true;
        _setStage(node, Stage.Readmitted);
        if (_holdings[node].place == Place.Escrow) _moveStake(node, Place.Staked);
        _setStatus(node, Status.Admitted);
    }

    /// @param conclusive Whether no innocent site could have given this evidence. If one could, the stake is
    /// forfeited only on the auditors' deliberate vote, or on a repeat after readmission.
    function _penalise(uint32 node, uint16 round, Offence offence, bool conclusive) internal {
        Case storage old = _cases[node];
        _cases[node] = Case({
            stage: Stage.Open,
            before: _members[node].status,
            automatic: conclusive || old.warned,
            warned: old.warned,
            seats: uint8(_auditors.length),
            round: round,
            since: uint64(block.timestamp),
            rejecting: 0,
            confirming: 0,
            forfeiting: 0
        });
        ++_openCases;
        emit Penalised(node, round, offence);
        _moveStake(node, Place.Escrow);
        _setStatus(node, Status.Suspended);
    }

    /// @dev Evidence from a round that an earlier case covered cannot be used again.
    function _answerable(uint32 node, uint16 round) internal view returns (bool) {
        Case storage case_ = _cases[node];
        return _terms.penalties && _holdings[node].place == Place.Staked && case_.stage != Stage.Upheld
            && round > case_.round && round <= _members[node].lastRound;
    }

    function _dismiss(uint32 node, Stage stage) private {
        _setStage(node, stage);
        _moveStake(node, Place.Staked);
        _setStatus(node, _cases[node].before);
    }

    function _setStage(uint32 node, Stage stage) private {
        if (_cases[node].stage == Stage.Open) --_openCases;
        _cases[node].stage = stage;
        emit CaseMoved(node, stage);
    }

    function _majority(uint32 ballots, uint8 seats) private pure returns (bool) {
        return 2 * Bits.count(ballots) > seats;
    }

    function _with(uint32 ballots, uint32 bit, bool set) private pure returns (uint32) {
        return set ? ballots | bit : ballots & ~bit;
    }
}
