// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Address} from "@openzeppelin/contracts/utils/Address.sol";
import {Referee} from "./Referee.sol";
import {Roles} from "./Roles.sol";
import {Rounds} from "./Rounds.sol";
import {Strikes} from "./Strikes.sol";
import "./Types.sol";

/// @notice One federation. This part makes its aggregator answer for each round with a bond.
contract Federation is Rounds {
    struct Bond {
        bool posted;
        uint32 accepted;
        uint48 retiredAt;
    }

    uint256 public immutable deployedAt;
    Referee public immutable referee;
    /// @notice What challengers and former aggregators may collect.
    mapping(address => uint256) public credit;
    mapping(address aggregator => Bond) private _bonds;

    event Agreed(Hashes hashes);
    event BondMoved(address indexed aggregator, Place place);
    event Impeached(uint16 indexed round, address auditor);
    event ChallengeFailed(uint16 indexed round, address challenger);
    /// @dev `challenger` is zero where the auditors decided.
    event Overturned(uint16 indexed round, address challenger);
    event Repaired(address indexed auditor, bytes32 modelHash, uint16 round, uint32[] without);

    error NotChallengeable();
    error AlreadyBonded();
    error NotAProof();

    constructor(
        Hashes memory hashes,
        Terms memory agreed,
        Policy memory limits,
        address aggregator_,
        address[] memory auditors_
    ) payable Roles(agreed, aggregator_, auditors_) Strikes(limits) {
        (deployedAt, referee) = (block.number, new Referee());
        _rounds[0].modelHash = hashes.firstModel;
        _state.lastActive = uint48(block.timestamp);
        emit Agreed(hashes);
    }

    function postBond() external payable onlyAggregator {
        require(!_bonded(), AlreadyBonded());
        _requireValue(_terms.bond);
        _bonds[msg.sender] = Bond(true, _appointments, 0);
        emit BondMoved(msg.sender, Place.Staked);
    }

    /// @notice Frees the caller's bond once it is out of office or the run is over, and its rounds are beyond challenge.
    function reclaimBond() external {
        Bond storage bond = _bonds[msg.sender];
        require(bond.posted, NotBonded());
        bool over = _state.phase == Phase.Finished || (_state.phase == Phase.Between && _waited(_state.lastActive));
        require(
            msg.sender == aggregator
                ? over && !challengeable(_line[_depth])
                : block.timestamp >= uint256(bond.retiredAt) + _terms.challengeSeconds,
            StillWaiting()
        );
        bond.posted = false;
        credit[msg.sender] += _terms.bond;
        emit BondMoved(msg.sender, Place.Outside);
    }

    function collect() external {
        uint256 amount = credit[msg.sender];
        require(amount > 0, NothingDueYet());
        delete credit[msg.sender];
        Address.sendValue(payable(msg.sender), amount);
    }

    /// @notice An open round is abandoned. The old aggregator's bond answers for its rounds as before.
    function replaceAggregator(address account) external onlyOwner {
        _bonds[aggregator].retiredAt = uint48(block.timestamp);
        if (_state.phase == Phase.Open) _state.phase = Phase.Between;
        _nameAggregator(account);
    }

    /// @notice A true proof overturns the round and earns half the bond; a false one costs the deposit. The other
    /// half goes to the nodes, so that an aggregator loses by challenging itself.
    /// @param judge One of the referee's three judging functions.
    /// @param proof That function's encoded arguments, less their first, whose place the record takes.
    function challenge(uint16 round, bytes4 judge, bytes calldata proof) external payable {
        _requireValue(_terms.deposit);
        require(challengeable(round), NotChallengeable());
        require(
            judge == Referee.wrongAggregate.selector || judge == Referee.wrongStep.selector
                || judge == Referee.receiptIgnored.selector,
            NotAProof()
        );
        Round storage accused = _rounds[round];
        bytes memory record = abi.encode(Referee.Record(address(this), accused.aggregator, accused.digest));
        if (abi.decode(Address.functionStaticCall(address(referee), bytes.concat(judge, record, proof)), (bool))) {
            uint256 prize = _takeBond(accused.aggregator) / 2;
            pool -= prize;
            credit[msg.sender] += msg.value + prize;
            _overturn(round, msg.sender);
        } else {
            pool += msg.value;
            emit ChallengeFailed(round, msg.sender);
        }
    }

    /// @notice For what no contract can recompute. A majority overturns the round, and the whole bond goes to the
    /// nodes, provided that the aggregator posted it under those auditors.
    function impeach(uint16 round) external {
        Round storage accused = _rounds[round];
        accused.impeaching |= uint32(1 << _callingAuditor());
        require(challengeable(round), NotChallengeable());
        emit Impeached(round, msg.sender);
        if (_majority(accused.impeaching, _bonds[accused.aggregator].accepted)) _takeBond(accused.aggregator);
        if (_majority(accused.impeaching, _appointments)) _overturn(round, address(0));
    }

    /// @notice An auditor's record of a model that it made from a round's, without some nodes' influence.
    function recordRepair(bytes32 repaired, uint16 round, uint32[] calldata without) external {
        _callingAuditor();
        emit Repaired(msg.sender, repaired, round, without);
    }

    function _bonded() internal view override returns (bool) {
        return _bonds[aggregator].posted;
    }

    function _takeBond(address from) private returns (uint256 amount) {
        if (!_bonds[from].posted) return 0;
        _bonds[from].posted = false;
        pool += amount = _terms.bond;
        emit BondMoved(from, Place.Pool);
    }

    /// @dev Spent privacy is never refunded, and points earned in a void round are kept: the nodes did their work.
    function _overturn(uint16 round, address challenger) private {
        _depth = _rounds[round].depth - 1;
        (_state.phase, _state.lastActive) = (Phase.Between, uint48(block.timestamp));
        emit Overturned(round, challenger);
    }
}
