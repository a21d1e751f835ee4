// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Member, Status, Terms} from "./Types.sol";

/// @notice Who is who. An account holds one role, so the aggregator can neither earn a forfeit nor judge itself.
abstract contract Roles {
    struct Seat {
        address account;
        uint32 appointment;
        uint16 approved;
    }

    uint256 private constant MAX_AUDITORS = 32;
    uint16 internal constant FULL_REPUTATION = 10_000;

    address public immutable owner;
    address public aggregator;

    Terms internal _terms;
    Member[] internal _members;
    Seat[] internal _seats;
    /// @dev Both hold an index plus one, so that zero means none.
    mapping(address => uint256) internal _nodeNumber;
    mapping(address => uint256) private _auditorNumber;
    /// @dev Counts appointments of auditors. A party's money answers only to those that it has accepted.
    uint32 internal _appointments;

    event AggregatorNamed(address indexed account);
    event AggregatorAnnounced(string url);
    event AuditorNamed(address indexed account, uint256 seat);
    event NodeAdmitted(uint32 indexed node, address account);
    event StatusChanged(uint32 indexed node, Status status);

    error OnlyOwner();
    error OnlyAggregator();
    error OnlyAuditor();
    error OnlyNode();
    error AlreadyHasRole(address account);
    error NoSeatLeft();
    error NoAuditor();

    modifier onlyOwner() {
        require(msg.sender == owner, OnlyOwner());
        _;
    }

    modifier onlyAggregator() {
        require(msg.sender == aggregator, OnlyAggregator());
        _;
    }

    constructor(Terms memory agreed, address aggregator_, address[] memory auditors_) {
        require(auditors_.length > 0, NoAuditor());
        owner = msg.sender;
        _terms = agreed;
        _nameAggregator(aggregator_);
        for (uint256 i; i < auditors_.length; ++i) {
            _seatAuditor(i, auditors_[i]);
        }
    }

    /// @notice Replaces the auditor in a seat, or fills the next new one.
    function seatAuditor(uint256 seat, address account) external onlyOwner {
        _seatAuditor(seat, account);
    }

    function announce(string calldata url) external onlyAggregator {
        emit AggregatorAnnounced(url);
    }

    function terms() external view returns (Terms memory) {
        return _terms;
    }

    function _admit(address account) internal returns (uint32 node) {
        require(_members.length < _terms.nodes, NoSeatLeft());
        _requireNoRole(account);
        node = uint32(_members.length);
        _members.push(Member(account, Status.Admitted, FULL_REPUTATION / 2, 0, 0, 0));
        _nodeNumber[account] = node + 1;
        emit NodeAdmitted(node, account);
    }

    function _setStatus(uint32 node, Status status) internal {
        _members[node].status = status;
        emit StatusChanged(node, status);
    }

    function _callingNode() internal view returns (uint32) {
        require(_nodeNumber[msg.sender] != 0, OnlyNode());
        return uint32(_nodeNumber[msg.sender] - 1);
    }

    function _callingAuditor() internal view returns (uint256 seat) {
        require(_auditorNumber[msg.sender] != 0, OnlyAuditor());
        return _auditorNumber[msg.sender] - 1;
    }

    function _nameAggregator(address account) internal {
        _requireNoRole(account);
        aggregator = account;
        emit AggregatorNamed(account);
    }

    /// @param ballots One bit for each seat.
    /// @param accepted Only auditors appointed by then count, so the owner gains nothing by seating its own.
    function _majority(uint256 ballots, uint32 accepted) internal view returns (bool) {
        (uint256 counted, uint256 seats) = (0, _seats.length);
        for (uint256 seat; seat < seats; ++seat) {
            if (ballots >> seat & 1 == 1 && _seats[seat].appointment <= accepted) ++counted;
        }
        return 2 * counted > seats;
    }

    function _seatAuditor(uint256 seat, address account) private {
        require(seat <= _seats.length && seat < MAX_AUDITORS, NoSeatLeft());
        _requireNoRole(account);
        if (seat == _seats.length) _seats.push();
        delete _auditorNumber[_seats[seat].account];
        _seats[seat] = Seat(account, ++_appointments, 0);
        _auditorNumber[account] = seat + 1;
        emit AuditorNamed(account, seat);
    }

    function _requireNoRole(address account) private view {
        require(
            account != aggregator && _nodeNumber[account] == 0 && _auditorNumber[account] == 0, AlreadyHasRole(account)
        );
    }
}
