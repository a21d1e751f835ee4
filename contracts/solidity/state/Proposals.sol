// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Kernel} from "../Types.sol";
import {RoundHistory} from "./RoundHistory.sol";

/// @notice The amendment that is proposed, the one in force, and which nodes have accepted each.
abstract contract Proposals is RoundHistory {
    /// @notice An amendment that waits for its answers.
    /// @dev `id` is zero when there is none. `acceptingNodes` counts active nodes alone. An `extension` changes
    /// nothing but the rounds. `funding` belongs to the owner until the amendment is adopted.
    struct Proposal {
        bytes32 id;
        uint256 funding;
        uint32 acceptingNodes;
        uint64 acceptingAuditors;
        bool extension;
        uint32 roundSeconds;
        uint24 nodes;
        uint16 rounds;
        Kernel kernel;
    }

    Proposal internal _proposal;
    /// @dev The latest amendment to be adopted, or zero under the founding agreement.
    bytes32 internal _inForce;
    mapping(bytes32 id => mapping(uint32 node => bool)) internal _accepted;

    /// @notice Whether a node has accepted the terms in force. Joining accepts the founding agreement alone, so that
    /// no amendment can be slipped in ahead of it.
    function _acceptsTerms(uint32 node) internal view returns (bool) {
        return _inForce == 0 || _accepted[_inForce][node];
    }
}
