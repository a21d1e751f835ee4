// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Strikes} from "./Strikes.sol";

/// @notice All of a federation's storage. `Federation` and its modules inherit this and declare none of their own, so
/// that they agree on the layout. The build checks that they do.
abstract contract State is Strikes {
    /// @dev Auditors' ballots to overturn a round: for a fault, or because they could not get its files.
    struct Objections {
        uint64 faulty;
        uint64 unavailable;
    }

    address internal _referee;
    /// @dev Only for commitments that reach the chain before their round is finalised.
    mapping(uint32 node => bytes32) internal _lastCommitment;
    mapping(uint16 round => Objections) internal _objections;
    /// @dev The round whose count of abstentions was last opened against a node.
    mapping(uint32 node => uint16 round) internal _payWithheldAt;

    error BudgetSpent();
}
