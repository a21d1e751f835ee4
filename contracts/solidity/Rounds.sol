// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Entries} from "./Entries.sol";
import {Messages} from "./Messages.sol";
import {Strikes} from "./Strikes.sol";
import {Trees} from "./Trees.sol";
import "./Types.sol";

/// @notice The provenance of each round. It holds hashes, never weights.
abstract contract Rounds is Strikes {
    enum Phase {
        Between,
        Open,
        Finished
    }

    struct State {
        Phase phase;
        uint16 round;
        uint24 selected;
        uint24 committed;
        uint32 epsilon;
        uint48 deadline;
        uint48 lastActive;
    }

    State internal _state;
    /// @dev Only for nodes that commit in a transaction of their own.
    mapping(uint32 node => bytes32) private _lastCommitment;
    mapping(uint16 round => bytes32) private _evidenceRoots;

    event RoundOpened(
        uint16 indexed round, bytes32 modelHash, uint48 deadline, uint64 basis, bytes32[3] seeds, uint32[] selected
    );
    event Committed(uint16 indexed round, uint32 node, bytes32 root);
    event RoundFinalised(uint16 indexed round, Outcome outcome, Entry[] entries);
    event Finished();
    event Extended(uint16 rounds);

    error WrongPhase(Phase phase, uint16 round);
    error NotBonded();
    error CannotCommit();
    error EntriesDifferFromCommitments();
    error NotTheAgreedKernel();
    error BudgetSpent();
    error TooManyPairs();
    error EvidenceMustBeSealed();
    error NotInThisRound(uint32 node);
    error NoConflict();

    /// @param basis The block whose active nodes `selected` was drawn from.
    /// @param seeds Hashes of the round's sampling, screen and noise seeds.
    function openRound(uint16 round, uint64 basis, bytes32[3] calldata seeds, uint32[] calldata selected)
        external
        onlyAggregator
    {
        _requirePhase(Phase.Between, round - 1);
        require(_bonded(), NotBonded());
        uint48 time = uint48(block.timestamp);
        _state = State(Phase.Open, round, uint24(selected.length), 0, _state.epsilon, time + _terms.roundSeconds, time);
        emit RoundOpened(round, modelHash(), _state.deadline, basis, seeds, selected);
    }

    function commit(uint16 round, bytes32 root) external {
        _requirePhase(Phase.Open, round);
        uint32 node = _callingNode();
        Member storage member = _members[node];
        require(
            member.status == Status.Active && member.lastRound < round && block.timestamp < _state.deadline,
            CannotCommit()
        );
        (member.lastRound, _lastCommitment[node]) = (round, root);
        ++_state.committed;
        emit Committed(round, node, root);
    }

    /// @notice Relays the commitments that nodes signed and records the result, in one transaction.
    /// @param entries In order of node index. None that a node sent itself may be dropped.
    /// @param signatures One for each entry that is relayed, in the same order.
    function finalise(
        Outcome calldata outcome,
        Entry[] calldata entries,
        Signature[] calldata signatures,
        Evidence[] calldata evidence
    ) external onlyAggregator {
        uint16 round = outcome.round;
        _requirePhase(Phase.Open, round);
        require(entries.length >= _state.selected || block.timestamp >= _state.deadline, StillWaiting());
        require(outcome.kernel == _terms.kernel || outcome.kernel == Kernel.Skipped, NotTheAgreedKernel());
        require(outcome.epsilon >= _state.epsilon && outcome.epsilon <= _terms.epsilon, BudgetSpent());
        bytes memory words = Entries.encoded(entries);
        _enter(round, entries, signatures);
        _record(outcome, entries.length, words);
        if (_terms.kernel == Kernel.NoisySum) {
            require(evidence.length == 0, EvidenceMustBeSealed());
            _evidenceRoots[round] = outcome.evidenceRoot;
        }
        uint256 pairs = 0;
        for (uint256 i; i < evidence.length; ++i) {
            _requireInRound(evidence[i].node, round);
            if (_onPair(evidence[i].test)) {
                _requireInRound(evidence[i].other, round);
                require(++pairs <= MAX_PAIRS, TooManyPairs());
            }
            _weigh(round, evidence[i]);
        }
        if (_depth >= _terms.rounds) _finish();
    }

    /// @notice Opens evidence from private rounds. It lies outside epsilon, so it may be opened only to penalise.
    function reveal(SealedEvidence[] calldata items) external onlyAggregator {
        uint32 casesBefore = _pendingCases;
        for (uint256 i; i < items.length; ++i) {
            SealedEvidence calldata item = items[i];
            bytes memory content = abi.encodePacked(item.salt, abi.encode(item.evidence));
            Trees.requireLeaf(_evidenceRoots[item.round], item.index, content, item.proof);
            _weigh(item.round, item.evidence);
        }
        require(_pendingCases > casesBefore, NoPenaltyFollows());
    }

    /// @notice Two different commitments that one node signed for one round: a fault that needs no screen.
    function reportConflict(uint16 round, uint32 node, bytes32[2] calldata roots, Signature[2] calldata signatures)
        external
        onlyAggregator
    {
        require(roots[0] != roots[1], NoConflict());
        for (uint256 i; i < 2; ++i) {
            address signer = Messages.committer(Messages.domain(address(this)), round, roots[i], signatures[i]);
            require(signer == _members[node].account, NoConflict());
        }
        require(_answerable(node, round), NoPenaltyFollows());
        _penalise(node, round, Offence.Protocol, false);
    }

    /// @notice Ends the run early, as when no quorum of nodes has privacy budget left.
    function finish() external onlyAggregator {
        _requirePhase(Phase.Between, _state.round);
        _finish();
    }

    /// @notice Opens a finished run for more rounds, and adds what is sent to the pool. A privacy budget cannot grow.
    function extend(uint16 more) external payable onlyOwner {
        _requirePhase(Phase.Finished, _state.round);
        require(_terms.epsilon == 0, BudgetSpent());
        (_state.phase, _state.lastActive) = (Phase.Between, uint48(block.timestamp));
        pool += msg.value;
        emit Extended(_terms.rounds = _depth + more);
    }

    function members(uint256 first, uint256 count) external view returns (Member[] memory page) {
        page = new Member[](count);
        for (uint256 i; i < count; ++i) {
            page[i] = _members[first + i];
        }
    }

    function _bonded() internal view virtual returns (bool);

    function _rewardsDue() internal view override returns (bool) {
        uint16 last = _line[_depth];
        bool audited = _state.phase == Phase.Finished && _approved(last);
        return _pendingCases == 0 && !challengeable(last) && (audited || _waited(_state.lastActive));
    }

    /// @dev Reputation moves an eighth of the way to full or to none. An included update earns it as points.
    function _enter(uint16 round, Entry[] calldata entries, Signature[] calldata signatures) private {
        (uint16 maxTurns, bytes32 domain) = (_terms.turns, Messages.domain(address(this)));
        (uint256 relayed, uint256 earned, uint256 lowest) = (0, 0, 0);
        for (uint256 i; i < entries.length; ++i) {
            (uint256 node, uint256 part, bytes32 root) = Entries.read(entries, i);
            Member storage own = _members[node];
            // Nothing here can overflow: each sum is bounded by the 65,535 round numbers.
            unchecked {
                bool committed = own.lastRound == round
                    ? _lastCommitment[uint32(node)] == root
                    : Messages.committer(domain, round, root, signatures[relayed++]) == own.account;
                require(committed && node >= lowest, EntriesDifferFromCommitments());
                lowest = node + 1;
                (uint256 reputation, uint256 turns, uint256 points) = (own.reputation, own.turns, own.points);
                if (part >= uint256(Part.Excluded)) require(++turns <= maxTurns, BudgetSpent());
                if (part == uint256(Part.Included) && own.status != Status.Banned) {
                    reputation += (FULL_REPUTATION - reputation) / 8;
                    points += reputation;
                    earned += reputation;
                } else if (part == uint256(Part.Excluded)) {
                    reputation -= reputation / 8;
                }
                Entries.keep(own, reputation, round, turns, points);
            }
        }
        require(entries.length - relayed == _state.committed, EntriesDifferFromCommitments());
        totalPoints += earned;
    }

    /// @dev Digest and event are what `abi.encode` would give, with the entries after ten words or nine.
    function _record(Outcome calldata outcome, uint256 count, bytes memory words) private {
        (uint16 round, uint48 time) = (outcome.round, uint48(block.timestamp));
        bytes32 digest = keccak256(bytes.concat(abi.encode(modelHash(), outcome, 10 * 32, count), words));
        _line[++_depth] = round;
        _rounds[round] = Round(digest, outcome.modelHash, msg.sender, time, _depth, 0);
        (_state.phase, _state.epsilon, _state.lastActive) = (Phase.Between, outcome.epsilon, time);
        bytes memory data = bytes.concat(abi.encode(outcome, 9 * 32, count), words);
        (bytes32 name, uint256 topic) = (RoundFinalised.selector, round);
        assembly ("memory-safe") {
            log2(add(data, 32), mload(data), name, topic)
        }
    }

    function _finish() private {
        _state.phase = Phase.Finished;
        emit Finished();
    }

    function _requireInRound(uint32 node, uint16 round) private view {
        require(_members[node].lastRound == round, NotInThisRound(node));
    }

    function _requirePhase(Phase phase, uint16 round) private view {
        require(_state.phase == phase && _state.round == round, WrongPhase(_state.phase, _state.round));
    }
}
