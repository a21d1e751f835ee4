// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Roles} from "./Roles.sol";
import {Strikes} from "./Strikes.sol";
import {Trees} from "./Trees.sol";
import "./Types.sol";

/// @notice One federation: its agreement, and the provenance of each round. It holds hashes, never weights.
contract Federation is Strikes, EIP712 {
    enum Phase {
        Between,
        Open,
        Sealed,
        Finished
    }

    struct State {
        Phase phase;
        uint16 round;
        uint24 selected;
        uint24 committed;
        uint32 epsilon;
        uint64 deadline;
        uint64 lastActive;
    }

    bytes32 private constant COMMITMENT = keccak256("Commitment(uint32 round,bytes32 root)");

    uint256 public immutable deployedAt;
    bytes32 public modelHash;
    /// @notice Binds a round's previous model, commitments, outcome and entries, for a contract to open.
    mapping(uint16 round => bytes32) public digests;

    State private _state;
    /// @dev A running hash of the round's commitments, in the order of their events.
    bytes32 private _commitments;
    mapping(uint16 round => bytes32) private _evidenceRoots;
    mapping(uint256 seat => uint16 round) private _approvals;

    event Agreed(Hashes hashes);
    event RoundOpened(
        uint16 indexed round, bytes32 modelHash, uint64 deadline, uint64 basis, bytes32[3] seeds, uint32[] selected
    );
    event Committed(uint16 indexed round, uint32 node, bytes32 root);
    event RoundSealed(uint16 indexed round);
    event RoundFinalised(uint16 indexed round, Outcome outcome, Entry[] entries);
    event Approved(address auditor, uint16 round);
    event Finished();

    error WrongPhase(Phase phase, uint16 round);
    error CannotCommit();
    error EntriesDifferFromCommitments();
    error BudgetSpent();
    error TooManyPairs();
    error EvidenceMustBeSealed();
    error NotInThisRound(uint32 node);
    error NoPenaltyFollows();
    error NoConflict();

    constructor(Hashes memory hashes, Terms memory agreed, Policy memory limits, address aggregator_, address[] memory auditors_)
        payable
        Roles(agreed, aggregator_, auditors_)
        Strikes(limits)
        EIP712("fedledger", "1")
    {
        deployedAt = block.number;
        modelHash = hashes.firstModel;
        _state.lastActive = uint64(block.timestamp);
        emit Agreed(hashes);
    }

    /// @param basis The block whose active nodes `selected` was drawn from.
    /// @param seeds Hashes of the round's sampling, screen and noise seeds.
    function openRound(uint16 round, uint64 basis, bytes32[3] calldata seeds, uint32[] calldata selected)
        external
        onlyAggregator
    {
        _requirePhase(Phase.Between, round - 1);
        uint64 time = uint64(block.timestamp);
        _state = State(Phase.Open, round, uint24(selected.length), 0, _state.epsilon, time + _terms.roundSeconds, time);
        _commitments = bytes32(uint256(round));
        emit RoundOpened(round, modelHash, _state.deadline, basis, seeds, selected);
    }

    function commit(uint16 round, bytes32 root) external {
        _requirePhase(Phase.Open, round);
        uint32 node = _callingNode();
        require(_mayCommit(_members[node], round), CannotCommit());
        _commitments = _commit(_commitments, round, node, root);
        ++_state.committed;
    }

    /// @notice Relays the commitments that nodes signed, and closes the round to any more.
    /// @dev One that cannot be recorded is passed over: a node must not be able to make the batch fail.
    function seal(uint16 round, SignedCommitment[] calldata batch) external onlyAggregator {
        _requirePhase(Phase.Open, round);
        (bytes32 running, uint24 committed) = (_commitments, _state.committed);
        for (uint256 i; i < batch.length; ++i) {
            SignedCommitment calldata signed = batch[i];
            Member storage member = _members[signed.node];
            if (_mayCommit(member, round) && _signer(round, signed) == member.account) {
                running = _commit(running, round, signed.node, signed.root);
                ++committed;
            }
        }
        require(committed >= _state.selected || block.timestamp >= _state.deadline, StillWaiting());
        (_commitments, _state.committed, _state.phase) = (running, committed, Phase.Sealed);
        emit RoundSealed(round);
    }

    /// @param entries One for each commitment, in order of node index, so that none can be dropped unseen.
    function finalise(Outcome calldata outcome, Entry[] calldata entries, Evidence[] calldata evidence)
        external
        onlyAggregator
    {
        uint16 round = outcome.round;
        _requirePhase(Phase.Sealed, round);
        require(entries.length == _state.committed, EntriesDifferFromCommitments());
        require(outcome.epsilon >= _state.epsilon && outcome.epsilon <= _terms.epsilon, BudgetSpent());
        _credit(round, entries);
        digests[round] = keccak256(abi.encode(modelHash, _commitments, outcome, entries));
        if (_terms.epsilon != 0) {
            require(evidence.length == 0, EvidenceMustBeSealed());
            _evidenceRoots[round] = outcome.evidenceRoot;
        }
        modelHash = outcome.modelHash;
        (_state.phase, _state.epsilon, _state.lastActive) = (Phase.Between, outcome.epsilon, uint64(block.timestamp));
        emit RoundFinalised(round, outcome, entries);

        uint256 pairs;
        for (uint256 i; i < evidence.length; ++i) {
            _requireInRound(evidence[i].node, round);
            if (_onPair(evidence[i].test)) {
                _requireInRound(evidence[i].other, round);
                require(++pairs <= MAX_PAIRS, TooManyPairs());
            }
            _weigh(round, evidence[i]);
        }
        if (round == _terms.rounds) _finish();
    }

    /// @notice Opens evidence from private rounds. It lies outside epsilon, so it may be opened only to penalise.
    function reveal(SealedEvidence[] calldata items) external onlyAggregator {
        uint32 casesBefore = _openCases;
        for (uint256 i; i < items.length; ++i) {
            SealedEvidence calldata item = items[i];
            bytes memory content = abi.encodePacked(item.salt, abi.encode(item.evidence));
            Trees.requireLeaf(_evidenceRoots[item.round], item.index, content, item.proof);
            _weigh(item.round, item.evidence);
        }
        require(_openCases > casesBefore, NoPenaltyFollows());
    }

    /// @notice Two different commitments that one node signed for one round: a fault that needs no screen.
    function reportConflict(uint16 round, SignedCommitment calldata first, SignedCommitment calldata second)
        external
        onlyAggregator
    {
        address account = _members[first.node].account;
        require(
            first.root != second.root && _signer(round, first) == account && _signer(round, second) == account,
            NoConflict()
        );
        require(_answerable(first.node, round), NoPenaltyFollows());
        _penalise(first.node, round, Offence.Protocol, false);
    }

    /// @notice Ends the run early, as when no quorum of nodes has privacy budget left.
    function finish() external onlyAggregator {
        _requirePhase(Phase.Between, _state.round);
        _finish();
    }

    /// @notice An auditor's word that it has replayed every round up to this one.
    function approve(uint16 round) external {
        require(digests[round] != 0, WrongPhase(_state.phase, _state.round));
        _approvals[_callingAuditor()] = round;
        emit Approved(msg.sender, round);
    }

    /// @notice Proves one coordinate of a committed update: it is `value * 2 ** exponent`.
    function openChunk(uint32 round, uint32 node, bytes32 root, Opening calldata opening, uint256 offset)
        external
        view
        returns (int16 value, int8 exponent)
    {
        Trees.requireChunk(address(this), round, node, root, opening);
        return Trees.coordinate(opening.payload, offset);
    }

    function members(uint256 first, uint256 count) external view returns (Member[] memory page) {
        page = new Member[](count);
        for (uint256 i; i < count; ++i) {
            page[i] = _members[first + i];
        }
    }

    function _approved(uint16 round) internal view override returns (bool) {
        uint256 approving;
        for (uint256 seat; seat < _auditors.length; ++seat) {
            if (_approvals[seat] >= round) ++approving;
        }
        return 2 * approving > _auditors.length;
    }

    function _rewardsDue() internal view override returns (bool) {
        bool audited = _state.phase == Phase.Finished && _approved(_state.round);
        return _openCases == 0 && (audited || _waited(_state.lastActive));
    }

    /// @dev Reputation moves an eighth of the way to full or to none. An included update earns it as points.
    function _credit(uint16 round, Entry[] calldata entries) private {
        (uint16 maxTurns, uint256 earned) = (_terms.turns, 0);
        for (uint256 i; i < entries.length; ++i) {
            Entry calldata entry = entries[i];
            Member memory member = _members[entry.node];
            require(
                member.lastRound == round && (i == 0 || entries[i - 1].node < entry.node),
                EntriesDifferFromCommitments()
            );
            if (entry.part < Part.Excluded) continue;
            require(++member.turns <= maxTurns, BudgetSpent());
            if (entry.part == Part.Included && member.status != Status.Banned) {
                member.reputation += (FULL_REPUTATION - member.reputation) / 8;
                member.points += member.reputation;
                earned += member.reputation;
            } else {
                member.reputation -= member.reputation / 8;
            }
            _members[entry.node] = member;
        }
        totalPoints += earned;
    }

    function _commit(bytes32 running, uint16 round, uint32 node, bytes32 root) private returns (bytes32) {
        _members[node].lastRound = round;
        emit Committed(round, node, root);
        return keccak256(abi.encode(running, node, root));
    }

    function _finish() private {
        _state.phase = Phase.Finished;
        emit Finished();
    }

    function _mayCommit(Member storage member, uint16 round) private view returns (bool) {
        return member.status == Status.Active && member.lastRound < round;
    }

    function _signer(uint16 round, SignedCommitment calldata signed) private view returns (address signer) {
        bytes32 digest = _hashTypedDataV4(keccak256(abi.encode(COMMITMENT, round, signed.root)));
        (signer,,) = ECDSA.tryRecover(digest, signed.r, signed.vs);
    }

    function _requireInRound(uint32 node, uint16 round) private view {
        require(_members[node].lastRound == round, NotInThisRound(node));
    }

    function _requirePhase(Phase phase, uint16 round) private view {
        require(_state.phase == phase && _state.round == round, WrongPhase(_state.phase, _state.round));
    }
}
