// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Member, Status, Terms} from "./Types.sol";

/// @notice Who is who. An account holds one role, so the aggregator can neither earn a forfeit nor judge itself.
abstract contract Roles {
    uint256 private constant MAX_AUDITORS = 32;
    uint16 internal constant FULL_REPUTATION = 10_000;

    address public immutable owner;
    address public aggregator;
    string public aggregatorUrl;

    Terms internal _terms;
    Member[] internal _members;
    address[] internal _auditors;
    /// @dev Both hold an index plus one, so that zero means none.
    mapping(address => uint256) internal _nodeNumber;
    mapping(address => uint256) private _auditorNumber;

    event AggregatorNamed(address account);
    event AggregatorAnnounced(string url);
    event AuditorNamed(uint256 seat, address account);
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
        _requireNoRole(aggregator_);
        aggregator = aggregator_;
        emit AggregatorNamed(aggregator_);
        for (uint256 i; i < auditors_.length; ++i) {
            _seatAuditor(auditors_[i]);
        }
    }

    /// @notice A new auditor has no vote on a case that is already open.
    function addAuditor(address account) external onlyOwner {
        _seatAuditor(account);
    }

    function announce(string calldata url) external onlyAggregator {
        aggregatorUrl = url;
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

    function _seatAuditor(address account) private {
        require(_auditors.length < MAX_AUDITORS, NoSeatLeft());
        _requireNoRole(account);
        emit AuditorNamed(_auditors.length, account);
        _auditors.push(account);
        _auditorNumber[account] = _auditors.length;
    }

    function _requireNoRole(address account) private view {
        require(
            account != aggregator && _nodeNumber[account] == 0 && _auditorNumber[account] == 0, AlreadyHasRole(account)
        );
    }
}
