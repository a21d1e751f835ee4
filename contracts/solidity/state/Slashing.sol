// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Offence, Place, Status} from "../Types.sol";
import {Rewards} from "./Rewards.sol";

/// @notice Slashing cases against nodes. A penalty suspends a node and puts its stake in escrow. The stake goes back
/// unless most of the auditors that the node has accepted vote deliberately to forfeit it.
abstract contract Slashing is Rewards {
    /// @notice How far a case has come.
    /// @dev An upheld case keeps the node out but leaves it its stake. A confirmed one takes the stake, once the
    /// time to appeal has passed.
    enum Stage {
        None,
        Open,
        Confirmed,
        Upheld,
        Forfeited,
        Rejected,
        Expired,
        Undone,
        Readmitted,
        Reinstated
    }

    /// @notice An auditor's vote on a case. `Confirm` keeps the node out, and only `Forfeit` slashes its stake.
    enum Ballot {
        Reject,
        Confirm,
        Forfeit
    }

    /// @notice One node's latest case.
    /// @dev `since` is when the case was opened or appealed. Each ballot field has one bit for each auditor.
    struct Case {
        Stage stage;
        Status before;
        Offence offence;
        bool appealed;
        uint16 round;
        uint48 since;
        uint48 confirmedAt;
        uint64 rejecting;
        uint64 confirming;
        uint64 forfeiting;
    }

    mapping(uint32 node => Case) internal _cases;
    mapping(uint32 node => mapping(uint16 round => uint64 auditors)) internal _charges;

    event Penalised(uint32 indexed node, uint16 round, Offence offence);
    event Voted(uint32 indexed node, uint16 round, address auditor, Ballot ballot);
    event CaseMoved(uint32 indexed node, Stage stage);

    error NoSuchCase();
    error NoPenaltyFollows();

    /// @notice Opens a case: suspends a node, and moves its stake to escrow.
    function _penalise(uint32 node, uint16 round, Offence offence) internal {
        _cases[node] =
            Case(Stage.Open, _members[node].status, offence, false, round, uint48(block.timestamp), 0, 0, 0, 0);
        emit Penalised(node, round, offence);
        _moveStake(node, Place.Escrow);
        _setStatus(node, Status.Suspended);
    }

    /// @notice Moves a case to the stage that most of the node's auditors have voted for.
    function _countBallots(uint32 node) internal {
        Case storage case_ = _cases[node];
        uint16 accepted = _holdings[node].accepted;
        if (_majority(case_.rejecting, accepted)) {
            _dismiss(node, Stage.Rejected);
        } else if (_majority(case_.forfeiting, accepted)) {
            if (case_.stage != Stage.Confirmed) case_.confirmedAt = uint48(block.timestamp);
            _setStage(node, Stage.Confirmed);
        } else {
            _setStage(node, _majority(case_.confirming, accepted) ? Stage.Upheld : Stage.Open);
        }
    }

    /// @notice Ends a case in the node's favour: its stake leaves escrow, and its suspension is lifted.
    function _dismiss(uint32 node, Stage stage) internal {
        _setStage(node, stage);
        if (_holdings[node].place == Place.Escrow) _moveStake(node, Place.Staked);
        if (_members[node].status == Status.Suspended) _setStatus(node, _cases[node].before);
    }

    /// @notice Returns ballots with one auditor's bit set or cleared.
    function _with(uint64 ballots, uint64 bit, bool set) internal pure returns (uint64) {
        return set ? ballots | bit : ballots & ~bit;
    }

    function _setStage(uint32 node, Stage stage) internal {
        _cases[node].stage = stage;
        emit CaseMoved(node, stage);
    }

    /// @notice Whether a node can be penalised for a round.
    /// @dev Evidence from a round that an earlier case covered cannot be used again.
    function _answerable(uint32 node, uint16 round) internal view returns (bool) {
        Case storage case_ = _cases[node];
        return _terms.penalties && _holdings[node].place == Place.Staked && case_.stage != Stage.Upheld
            && round > case_.round && round <= _members[node].lastRound && _stands(round);
    }

    /// @return The time from which a case takes no more votes and no appeal, and anyone may conclude it.
    function _caseDeadline(Case storage case_) internal view returns (uint256) {
        return case_.stage == Stage.Confirmed
            ? uint256(case_.confirmedAt) + _terms.challengeSeconds
            : uint256(case_.since) + _terms.waitSeconds;
    }
}
