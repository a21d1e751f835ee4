// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Stakes} from "./Stakes.sol";
import {Offence, Place, Status} from "./Types.sol";

/// @notice A penalty suspends a node and puts its stake in escrow. It goes back unless most auditors confirm.
abstract contract Cases is Stakes {
    enum Ballot {
        Reject,
        Confirm,
        Forfeit
    }

    /// @dev An upheld case keeps the node out but leaves it its stake. A confirmed one takes the stake, once the
    /// time to challenge its round and to appeal has passed.
    enum Stage {
        None,
        Open,
        Confirmed,
        Upheld,
        Forfeited,
        Rejected,
        Expired,
        Undone,
        Readmitted
    }

    /// @dev Each ballot field has one bit for each auditor's seat. `warned` is the round of the last upheld case.
    struct Case {
        Stage stage;
        Status before;
        bool automatic;
        bool appealed;
        uint16 round;
        uint16 warned;
        uint48 since;
        uint32 rejecting;
        uint32 confirming;
        uint32 forfeiting;
    }

    /// @dev Those that are open or confirmed. Rewards wait for them, since a forfeit adds to the pool.
    uint32 internal _pendingCases;
    mapping(uint32 node => Case) private _cases;
    mapping(uint32 node => mapping(uint16 lastRound => uint256)) private _charges;

    event Penalised(uint32 indexed node, uint16 round, Offence offence);
    event Voted(uint32 indexed node, uint16 round, address auditor, Ballot ballot);
    event CaseMoved(uint32 indexed node, Stage stage);
    event Appealed(uint32 indexed node, string grounds);
    event Charged(uint32 indexed node, address auditor, bytes32 traceHash);

    error NoSuchCase();
    error StillWaiting();
    error NoPenaltyFollows();

    /// @notice An auditor may change its ballot for as long as the stake is in escrow.
    function vote(uint32 node, uint16 round, Ballot ballot) external {
        uint32 bit = uint32(1 << _callingAuditor());
        Case storage case_ = _cases[node];
        require(_holdings[node].place == Place.Escrow && case_.round == round, NoSuchCase());
        case_.rejecting = _with(case_.rejecting, bit, ballot == Ballot.Reject);
        case_.confirming = _with(case_.confirming, bit, ballot != Ballot.Reject);
        case_.forfeiting = _with(case_.forfeiting, bit, ballot == Ballot.Forfeit);
        emit Voted(node, round, msg.sender, ballot);

        if (_majority(case_.rejecting, _appointments)) {
            _dismiss(node, Stage.Rejected);
        } else if (_majority(case_.automatic ? case_.confirming : case_.forfeiting, _holdings[node].accepted)) {
            _setStage(node, Stage.Confirmed);
        } else {
            _setStage(node, _majority(case_.confirming, _appointments) ? Stage.Upheld : Stage.Open);
        }
    }

    /// @notice Once for each case. It wipes the ballots, and the stake is then taken only on a deliberate vote.
    function appeal(string calldata grounds) external {
        uint32 node = _callingNode();
        Case storage case_ = _cases[node];
        require(_holdings[node].place == Place.Escrow && !case_.appealed, NoSuchCase());
        (case_.appealed, case_.automatic, case_.since) = (true, false, uint48(block.timestamp));
        (case_.rejecting, case_.confirming, case_.forfeiting) = (0, 0, 0);
        emit Appealed(node, grounds);
        _setStage(node, Stage.Open);
    }

    /// @notice Anyone may end a case whose round is void, or whose time has run out.
    function conclude(uint32 node) external {
        Case storage case_ = _cases[node];
        Stage stage = case_.stage;
        require(_pending(stage) || stage == Stage.Upheld, NoSuchCase());
        if (!_stands(case_.round) && _holdings[node].place != Place.Outside) {
            _dismiss(node, Stage.Undone);
        } else if (stage == Stage.Confirmed) {
            require(_windowClosed(case_.round, case_.since), StillWaiting());
            _setStage(node, Stage.Forfeited);
            _dropPoints(node);
            _moveStake(node, Place.Pool);
            _setStatus(node, Status.Banned);
        } else {
            require(_holdings[node].place == Place.Escrow, NoSuchCase());
            require(_waited(case_.since), StillWaiting());
            if (stage == Stage.Open) _dismiss(node, Stage.Expired);
            else _moveStake(node, Place.Staked);
        }
    }

    /// @notice The node must still `join` again, so the owner cannot force it into a repeat that costs its stake.
    function readmit(uint32 node) external onlyOwner {
        Case storage case_ = _cases[node];
        if (case_.stage == Stage.Upheld) {
            case_.warned = case_.round;
            _setStage(node, Stage.Readmitted);
            if (_holdings[node].place == Place.Escrow) _moveStake(node, Place.Staked);
        } else {
            // Only once its stake is out, or the owner could keep it from ever leaving.
            require(_members[node].status == Status.Left && _holdings[node].place == Place.Outside, NoSuchCase());
        }
        _setStatus(node, Status.Admitted);
    }

    /// @notice An auditor's finding, after the fact, that a node taught a backdoor. A majority opens a case.
    function charge(uint32 node, uint16 round, bytes32 traceHash) external {
        uint256 charging = _charges[node][round] |= 1 << _callingAuditor();
        require(_answerable(node, round), NoPenaltyFollows());
        emit Charged(node, msg.sender, traceHash);
        if (_majority(charging, _appointments)) _penalise(node, round, Offence.Backdoor, false);
    }

    /// @param conclusive Whether no innocent site could have given this evidence. If one could, the stake is
    /// forfeited only on the auditors' deliberate vote, or on a repeat after readmission.
    function _penalise(uint32 node, uint16 round, Offence offence, bool conclusive) internal {
        uint16 warned = _cases[node].warned;
        bool automatic = conclusive || _stands(warned);
        _cases[node] =
            Case(Stage.Open, _members[node].status, automatic, false, round, warned, uint48(block.timestamp), 0, 0, 0);
        ++_pendingCases;
        emit Penalised(node, round, offence);
        _moveStake(node, Place.Escrow);
        _setStatus(node, Status.Suspended);
    }

    /// @dev Evidence from a round that an earlier case covered cannot be used again.
    function _answerable(uint32 node, uint16 round) internal view returns (bool) {
        Case storage case_ = _cases[node];
        return _terms.penalties && _holdings[node].place == Place.Staked && case_.stage != Stage.Upheld
            && round > case_.round && round <= _members[node].lastRound && _stands(round);
    }

    function _dismiss(uint32 node, Stage stage) private {
        _setStage(node, stage);
        _moveStake(node, Place.Staked);
        if (_members[node].status == Status.Suspended) _setStatus(node, _cases[node].before);
    }

    function _setStage(uint32 node, Stage stage) private {
        if (_pending(stage)) ++_pendingCases;
        if (_pending(_cases[node].stage)) --_pendingCases;
        _cases[node].stage = stage;
        emit CaseMoved(node, stage);
    }

    function _pending(Stage stage) private pure returns (bool) {
        return stage == Stage.Open || stage == Stage.Confirmed;
    }

    function _with(uint32 ballots, uint32 bit, bool set) private pure returns (uint32) {
        return set ? ballots | bit : ballots & ~bit;
    }
}
