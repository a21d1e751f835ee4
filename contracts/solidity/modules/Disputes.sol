// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Address} from "@openzeppelin/contracts/utils/Address.sol";
import {Referee} from "../Referee.sol";
import {State} from "../state/State.sol";
import {Place} from "../Types.sol";

/// @notice The module through which rounds are approved or overturned, and through which an aggregator loses its bond.
contract Disputes is State {
    event Approved(address indexed auditor, uint16 round);
    event WatchingChanged(address indexed auditor, bool watching);
    event Impeached(uint16 indexed round, address auditor);
    event ReportedUnavailable(uint16 indexed round, address auditor);
    event ChallengeFailed(uint16 indexed round, address challenger);
    /// @dev `challenger` is zero where the auditors decided.
    event Overturned(uint16 indexed round, address challenger);
    event Repaired(address indexed auditor, bytes32 modelHash, uint16 round, uint32[] without);

    error NoSuchRound();
    error NotChallengeable();
    error NotAProof();

    /// @notice An auditor's word that it has replayed this round, and each earlier one that it can still object to.
    function approve(uint16 round) external counted {
        uint64 bit = _callingAuditor();
        require(_stands(round), NoSuchRound());
        _approvedThrough[bit] = round;
        emit Approved(msg.sender, round);
    }

    /// @notice Says that an auditor stops watching a finished run, or watches again. A run that is opened again waits
    /// for most of its auditors, so that no round passes unseen.
    function setWatching(bool watching) external counted {
        uint64 bit = _callingAuditor();
        if (!watching) _requirePhase(Phase.Finished, _progress.round);
        _signedOff = watching ? _signedOff & ~bit : _signedOff | bit;
        emit WatchingChanged(msg.sender, watching);
    }

    /// @notice A true proof overturns the round and earns half the bond; a false one costs the deposit. The other
    /// half goes to the nodes, so that an aggregator loses by challenging itself from another account.
    /// @param judge One of the referee's three judging functions.
    /// @param proof That function's encoded arguments, less their first, whose place the record takes.
    function challenge(uint16 round, bytes4 judge, bytes calldata proof) external payable counted {
        _requireValue(_terms.deposit);
        require(_challengeable(round), NotChallengeable());
        require(
            judge == Referee.wrongAggregate.selector || judge == Referee.wrongStep.selector
                || judge == Referee.receiptIgnored.selector,
            NotAProof()
        );
        address accused = _rounds[round].aggregator;
        bytes memory record = abi.encode(Referee.Record(address(this), accused, _rounds[round].digest));
        if (abi.decode(Address.functionStaticCall(_referee, bytes.concat(judge, record, proof)), (bool))) {
            uint256 bond = _takeBond(accused);
            uint256 prize = msg.sender == accused ? 0 : bond / 2;
            _credit[msg.sender] += msg.value + prize;
            _addToPool(round, bond - prize);
            _overturn(round, msg.sender);
        } else {
            _addToPool(round, msg.value);
            emit ChallengeFailed(round, msg.sender);
        }
    }

    /// @notice An auditor's ballot that a round has a fault which no contract can recompute. Most of the auditors of
    /// the round's time, whom the aggregator had accepted, overturn it and give the bond to the nodes. They may still
    /// take the bond once the round is void.
    function impeach(uint16 round) external counted {
        _objections[round].faulty |= _callingAuditor();
        address accused = _rounds[round].aggregator;
        require(accused != address(0) && _inChallengeWindow(round), NotChallengeable());
        emit Impeached(round, msg.sender);
        if (round > _bonds[accused].postedAfter && _majority(_objections[round].faulty, _rounds[round].appointment)) {
            _addToPool(round, _takeBond(accused));
        }
        _overturnIfMostObject(round);
    }

    /// @notice An auditor's ballot that a round must not stand, though the aggregator may not be to blame, as when its
    /// files do not arrive. It counts towards overturning the round, but not towards taking the bond.
    function reportUnavailable(uint16 round) external counted {
        _objections[round].unavailable |= _callingAuditor();
        require(_challengeable(round), NotChallengeable());
        emit ReportedUnavailable(round, msg.sender);
        _overturnIfMostObject(round);
    }

    /// @notice An auditor's record of a model that it made from a round's, without some nodes' influence.
    function recordRepair(bytes32 repaired, uint16 round, uint32[] calldata without) external counted {
        require(_isSeated(msg.sender), OnlyAuditor());
        emit Repaired(msg.sender, repaired, round, without);
    }

    function _takeBond(address from) private returns (uint256 amount) {
        if (!_bonds[from].posted) return 0;
        _bonds[from].posted = false;
        emit BondMoved(from, Place.Pool);
        return _terms.bond;
    }

    function _overturnIfMostObject(uint16 round) private {
        Objections storage objections = _objections[round];
        if (_stands(round) && _majority(objections.faulty | objections.unavailable, _rounds[round].appointment)) {
            _overturn(round, address(0));
        }
    }

    /// @dev Spent privacy is never refunded. `restoreScores` then takes back the void rounds' points.
    function _overturn(uint16 round, address challenger) private {
        _depth = _rounds[round].depth - 1;
        (_progress.phase, _progress.lastActive) = (Phase.Between, uint48(block.timestamp));
        _progress.lastTrained = _tip();
        emit Overturned(round, challenger);
    }
}
