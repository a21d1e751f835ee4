// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Messages} from "../libraries/Messages.sol";
import {Trees} from "../libraries/Trees.sol";
import {State} from "../state/State.sol";
import {Evidence, Offence, Place, SealedEvidence, Signature, Status} from "../Types.sol";

/// @notice The module that opens cases between rounds, and decides all cases. No measurement forfeits a stake by itself.
contract Penalties is State {
    enum Ballot {
        Reject,
        Confirm,
        Forfeit
    }

    event Voted(uint32 indexed node, uint16 round, address auditor, Ballot ballot);
    event Appealed(uint32 indexed node, string grounds);
    event Charged(uint32 indexed node, address auditor, bytes32 traceHash);

    error NoConflict();
    error NotAgainstThisNode();
    error TooLate();

    /// @notice Opens evidence from private rounds against one node. It lies outside epsilon, so it may be opened only
    /// to penalise that node. Evidence on a pair does not count against the other.
    function reveal(uint32 node, SealedEvidence[] calldata items) external onlyAggregator counted {
        require(_holdings[node].place == Place.Staked, NoPenaltyFollows());
        for (uint256 i; i < items.length; ++i) {
            SealedEvidence calldata item = items[i];
            Evidence calldata evidence = item.evidence;
            bytes memory content = abi.encodePacked(item.salt, abi.encode(evidence));
            Trees.requireLeaf(_evidenceRoots[item.round], item.index, content, item.proof);
            require(evidence.node == node || (_onPair(evidence.test) && evidence.other == node), NotAgainstThisNode());
            (bool past, uint16 likeness) = _weigh(item.round, evidence);
            if (past) _strike(node, item.round, evidence.test, likeness);
        }
        require(_holdings[node].place == Place.Escrow, NoPenaltyFollows());
    }

    /// @notice Two different commitments that one node signed for one round: a fault that needs no screen.
    function reportConflict(uint16 round, uint32 node, bytes32[2] calldata roots, Signature[2] calldata signatures)
        external
        onlyAggregator
        counted
    {
        require(roots[0] != roots[1], NoConflict());
        for (uint256 i; i < 2; ++i) {
            address signer = Messages.committer(Messages.domain(address(this)), round, roots[i], signatures[i]);
            require(signer == _members[node].account, NoConflict());
        }
        require(_answerable(node, round), NoPenaltyFollows());
        _penalise(node, round, Offence.Protocol);
    }

    /// @notice An auditor's finding, after the fact, that a node taught a backdoor. A majority opens a case.
    function charge(uint32 node, uint16 round, bytes32 traceHash) external counted {
        _charges[node][round] |= _callingAuditor();
        require(_answerable(node, round), NoPenaltyFollows());
        emit Charged(node, msg.sender, traceHash);
        if (_majority(_charges[node][round], _holdings[node].accepted)) _penalise(node, round, Offence.Backdoor);
    }

    /// @notice An auditor's ballot on a case, which it may change until the case's deadline. Only the auditors that
    /// the node has accepted count. `Confirm` keeps the node out, and only `Forfeit` takes its stake.
    function vote(uint32 node, uint16 round, Ballot ballot) external counted {
        uint64 bit = _callingAuditor();
        Case storage case_ = _cases[node];
        require(_holdings[node].place == Place.Escrow && case_.round == round, NoSuchCase());
        require(block.timestamp < _caseDeadline(case_), TooLate());
        case_.rejecting = _with(case_.rejecting, bit, ballot == Ballot.Reject);
        case_.confirming = _with(case_.confirming, bit, ballot != Ballot.Reject);
        case_.forfeiting = _with(case_.forfeiting, bit, ballot == Ballot.Forfeit);
        emit Voted(node, round, msg.sender, ballot);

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

    /// @notice Wipes the ballots, so that the auditors must vote again. Once for each case, and before its deadline.
    function appeal(string calldata grounds) external counted {
        uint32 node = _callingNode();
        Case storage case_ = _cases[node];
        require(_holdings[node].place == Place.Escrow && !case_.appealed, NoSuchCase());
        require(block.timestamp < _caseDeadline(case_), TooLate());
        (case_.appealed, case_.since) = (true, uint48(block.timestamp));
        (case_.rejecting, case_.confirming, case_.forfeiting) = (0, 0, 0);
        emit Appealed(node, grounds);
        _setStage(node, Stage.Open);
    }

    /// @notice Ends a case whose round is void, or whose deadline has passed. Anyone may call it.
    function conclude(uint32 node) external counted {
        Case storage case_ = _cases[node];
        Stage stage = case_.stage;
        require(stage == Stage.Open || stage == Stage.Confirmed || stage == Stage.Upheld, NoSuchCase());
        if (!_stands(case_.round)) return _dismiss(node, Stage.Undone);
        require(_holdings[node].place == Place.Escrow, NoSuchCase());
        bool decidedEarly = stage != Stage.Open && _closedByAuditors(case_.round);
        require(block.timestamp >= _caseDeadline(case_) || decidedEarly, StillWaiting());
        if (stage == Stage.Confirmed) _forfeit(node);
        else if (stage == Stage.Upheld) _moveStake(node, Place.Staked);
        else _dismiss(node, Stage.Expired);
    }

    /// @notice The time from which a node's case takes no more votes and no appeal.
    function caseDeadline(uint32 node) external view returns (uint256) {
        return _caseDeadline(_cases[node]);
    }

    /// @notice The likeness, in thousandths, of the last pair that counted against a node.
    function sybilScore(uint32 node) external view returns (uint16) {
        return _sybilScores[node];
    }

    function _forfeit(uint32 node) private {
        _setStage(node, Stage.Forfeited);
        _dropPoints(node);
        _moveStake(node, Place.Pool);
        _addToPool(_cases[node].round, _terms.stake);
        _setStatus(node, Status.Banned);
    }

    function _dismiss(uint32 node, Stage stage) private {
        _setStage(node, stage);
        if (_holdings[node].place == Place.Escrow) _moveStake(node, Place.Staked);
        if (_members[node].status == Status.Suspended) _setStatus(node, _cases[node].before);
    }

    function _with(uint64 ballots, uint64 bit, bool set) private pure returns (uint64) {
        return set ? ballots | bit : ballots & ~bit;
    }
}
