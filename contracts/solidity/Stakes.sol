// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Address} from "@openzeppelin/contracts/utils/Address.sol";
import {Timeline} from "./Timeline.sol";
import {Member, Place, Status} from "./Types.sol";

/// @notice Stakes and rewards. Every stake is the agreed amount, and moves only through `_moveStake`.
abstract contract Stakes is Timeline {
    struct Holding {
        Place place;
        uint32 accepted;
        uint64 leftAt;
    }

    /// @notice The owner's funding and all forfeits. Nodes share it by their points; nobody else can draw on it.
    uint256 public pool;
    uint256 public totalPoints;
    mapping(uint32 node => Holding) internal _holdings;

    event StakeMoved(uint32 indexed node, Place place);
    event Withdrawn(uint32 indexed node, uint256 stake, uint256 reward);

    error WrongAmount(uint256 expected);
    error WrongStatus(Status status);
    error RegistrationClosed();
    error StakeInEscrow();
    error NothingDueYet();

    constructor() payable {
        pool = msg.value;
    }

    /// @notice Sent with a stake for each account, it stakes for them too.
    function admit(address[] calldata accounts, bool staked) external payable onlyOwner {
        _requireValue(staked ? uint256(_terms.stake) * accounts.length : 0);
        for (uint256 i; i < accounts.length; ++i) {
            uint32 node = _admit(accounts[i]);
            if (staked) _activate(node);
        }
    }

    /// @notice An admitted node's consent to the agreement. Under open registration, it admits too.
    function join() external payable {
        require(_nodeNumber[msg.sender] != 0 || _terms.openRegistration, RegistrationClosed());
        uint32 node = _nodeNumber[msg.sender] == 0 ? _admit(msg.sender) : _callingNode();
        require(_members[node].status == Status.Admitted, WrongStatus(_members[node].status));
        _requireValue(_holdings[node].place == Place.Staked ? 0 : _terms.stake);
        _activate(node);
    }

    /// @notice From now on the auditors of the day may take this node's stake, not only those it joined under.
    function acceptAuditors() external {
        _holdings[_callingNode()].accepted = _appointments;
    }

    function resign() external {
        uint32 node = _callingNode();
        Status status = _members[node].status;
        require(status != Status.Left && status != Status.Banned, WrongStatus(status));
        require(_holdings[node].place != Place.Escrow, StakeInEscrow());
        _holdings[node].leftAt = uint64(block.timestamp);
        _setStatus(node, Status.Left);
    }

    /// @notice Each node collects for itself, so one that cannot be paid holds up nobody else.
    function withdraw() external {
        uint32 node = _callingNode();
        (uint256 stake, uint256 reward, bool stakeFree) = _due(node);
        require(stakeFree || reward > 0, NothingDueYet());
        if (stakeFree) _moveStake(node, Place.Outside);
        if (reward > 0) {
            pool -= reward;
            _dropPoints(node);
        }
        emit Withdrawn(node, stake, reward);
        Address.sendValue(payable(msg.sender), stake + reward);
    }

    function _moveStake(uint32 node, Place to) internal {
        _holdings[node].place = to;
        if (to == Place.Pool) pool += _terms.stake;
        emit StakeMoved(node, to);
    }

    function _dropPoints(uint32 node) internal {
        totalPoints -= _members[node].points;
        _members[node].points = 0;
    }

    function _rewardsDue() internal view virtual returns (bool);

    function _due(uint32 node) private view returns (uint256 stake, uint256 reward, bool stakeFree) {
        Member memory member = _members[node];
        Holding memory holding = _holdings[node];
        stakeFree = member.status == Status.Left && holding.place == Place.Staked
            && (_approved(member.lastRound) || _waited(holding.leftAt));
        if (stakeFree) stake = _terms.stake;
        if (member.points > 0 && _rewardsDue()) reward = pool * member.points / totalPoints;
    }

    function _activate(uint32 node) private {
        _holdings[node].accepted = _appointments;
        _moveStake(node, Place.Staked);
        _setStatus(node, Status.Active);
    }

    function _requireValue(uint256 expected) internal view {
        require(msg.value == expected, WrongAmount(expected));
    }
}
