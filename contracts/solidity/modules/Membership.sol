// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {State} from "../state/State.sol";
import {Place, Status} from "../Types.sol";

/// @notice The module through which parties join, leave and are replaced.
contract Membership is State {
    event AggregatorAnnounced(string url);
    event OfficialsAccepted(address indexed account, uint16 appointment);

    error WrongStatus(Status status);
    error RegistrationClosed();
    error StakeInEscrow();
    error AlreadyBonded();
    error OfficialsHaveChanged();

    /// @notice Admits accounts as nodes. With `staked`, it also stakes for them and makes them active.
    /// @dev Requires a free seat and no other role for each account and, with `staked`, a stake for each. Emits
    /// `NodeAdmitted` and, with `staked`, `StakeMoved` and `StatusChanged`.
    function admit(address[] calldata accounts, bool staked) external payable onlyOwner counted {
        _requireValue(staked ? uint256(_terms.stake) * accounts.length : 0);
        for (uint256 i; i < accounts.length; ++i) {
            uint32 node = _admit(accounts[i]);
            if (staked) _activate(node);
        }
    }

    /// @notice Admits an account as the node with this index, which is its site's position in the agreement.
    /// @dev Requires that the seat is agreed and vacant, and that the account has no other role. Emits `NodeAdmitted`.
    function admitAt(uint32 node, address account) external onlyOwner counted {
        _admitAt(node, account);
    }

    /// @notice Stakes for the calling node and makes it active, as its consent to the agreement and the officials.
    /// Under open registration it admits the caller too.
    /// @dev Requires an admitted node, and its stake unless that is still held. Emits `StakeMoved` and `StatusChanged`.
    function join() external payable counted {
        require(_nodeNumber[msg.sender] != 0 || _terms.openRegistration, RegistrationClosed());
        uint32 node = _nodeNumber[msg.sender] == 0 ? _admit(msg.sender) : _callingNode();
        require(_members[node].status == Status.Admitted, WrongStatus(_members[node].status));
        _requireValue(_holdings[node].place == Place.Staked ? 0 : _terms.stake);
        _activate(node);
    }

    /// @notice Records a node's or the aggregator's consent to today's officials, who then judge its stake or bond.
    /// @dev Requires that `appointment` is the latest. Emits `OfficialsAccepted`.
    /// @param appointment The latest one that the caller has seen, so that the owner cannot slip in another.
    function acceptAuditors(uint16 appointment) external counted {
        require(appointment == _appointments, OfficialsHaveChanged());
        if (msg.sender == _aggregator) {
            _bonds[msg.sender].accepted = appointment;
        } else {
            uint32 node = _callingNode();
            if (_members[node].status == Status.Active && _holdings[node].accepted != appointment) ++_consentingNodes;
            _holdings[node].accepted = appointment;
        }
        emit OfficialsAccepted(msg.sender, appointment);
    }

    /// @notice Leaves the federation. The stake still answers for a round that is open, since a commitment that the
    /// node has signed for it may yet be relayed.
    /// @dev Requires a node that has not left or been banned, and whose stake is not in escrow. Emits `StatusChanged`.
    function resign() external counted {
        uint32 node = _callingNode();
        Status status = _members[node].status;
        Holding storage holding = _holdings[node];
        require(status != Status.Left && status != Status.Banned, WrongStatus(status));
        require(holding.place != Place.Escrow, StakeInEscrow());
        holding.leftAt = uint48(block.timestamp);
        // A round under terms that the node has not accepted could have any deadline, and so hold the stake for ever.
        if (_progress.phase == Phase.Open && _acceptsTerms(node)) {
            holding.leftInRound = _progress.round;
            if (_progress.deadline > holding.leftAt) holding.leftAt = _progress.deadline;
        }
        _setStatus(node, Status.Left);
    }

    /// @notice Lets back a node whose case was upheld, or that has withdrawn. It must still `join` again.
    /// @dev Emits `StatusChanged` and, for an upheld case, `CaseMoved`.
    function readmit(uint32 node) external onlyOwner counted {
        Status status = _members[node].status;
        if (_cases[node].stage == Stage.Upheld && status == Status.Suspended) {
            _setStage(node, Stage.Readmitted);
            if (_holdings[node].place == Place.Escrow) _moveStake(node, Place.Staked);
        } else {
            // Only once its stake is out, or the owner could keep it from ever leaving.
            require(status == Status.Left && _holdings[node].place == Place.Outside, NoSuchCase());
            if (_cases[node].stage == Stage.Upheld) _setStage(node, Stage.Readmitted);
        }
        _setStatus(node, Status.Admitted);
    }

    /// @notice Replaces the auditor in a seat, or fills the next new one, and starts a reward period.
    /// @dev Requires an account with no other role. Emits `AuditorNamed`.
    function seatAuditor(uint256 seat, address account) external onlyOwner counted {
        _splitPeriod();
        _seatAuditor(seat, account);
    }

    /// @notice Names another aggregator, and starts a reward period. An open round is abandoned. The old one's bond
    /// answers for its rounds as before.
    /// @dev Requires an account with no other role. Emits `AggregatorNamed`.
    function replaceAggregator(address account) external onlyOwner counted {
        _bonds[_aggregator].retiredAt = uint48(block.timestamp);
        if (_progress.phase == Phase.Open) _progress.phase = Phase.Between;
        _splitPeriod();
        _nameAggregator(account);
    }

    /// @notice Publishes the URL at which members reach the aggregator.
    /// @dev Emits `AggregatorAnnounced`.
    function announce(string calldata url) external onlyAggregator counted {
        emit AggregatorAnnounced(url);
    }

    /// @notice Posts the aggregator's bond, as its consent to today's auditors.
    /// @dev Requires the agreed amount, and no bond already posted. Emits `BondMoved`.
    function postBond() external payable onlyAggregator counted {
        require(!_bonds[msg.sender].posted, AlreadyBonded());
        _requireValue(_terms.bond);
        _bonds[msg.sender] = Bond(true, _appointments, _progress.round, 0);
        emit BondMoved(msg.sender, Place.Staked);
    }

    function _activate(uint32 node) private {
        _holdings[node].accepted = _appointments;
        _moveStake(node, Place.Staked);
        _setStatus(node, Status.Active);
    }
}
