// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {MessageHashUtils} from "@openzeppelin/contracts/utils/cryptography/MessageHashUtils.sol";
import {Messages} from "./libraries/Messages.sol";
import {Signature} from "./Types.sol";

/// @notice The nodes' signed votes on the model that one round started from. The round's record names its poll.
/// @dev A contract of its own, so that a federation that takes no votes pays nothing for them.
contract Poll {
    struct Vote {
        address account;
        bool poisoned;
        Signature signature;
    }

    uint256 public immutable against;

    event ModelJudged(address indexed federation, uint32 indexed round, address account, bool poisoned);

    error NotThatAccountsVote(address account);

    /// @notice Publishes the votes, and counts those that call the model poisoned.
    /// @dev Requires each account's own signature. Emits `ModelJudged` for each.
    constructor(address federation, uint32 round, Vote[] memory votes) {
        (bytes32 domain, uint256 count) = (Messages.domain(federation), 0);
        for (uint256 i; i < votes.length; ++i) {
            Vote memory vote = votes[i];
            bytes32 body = keccak256(abi.encode(keccak256("Vote(uint32 round,bool poisoned)"), round, vote.poisoned));
            bytes32 digest = MessageHashUtils.toTypedDataHash(domain, body);
            address signer = ECDSA.recover(digest, vote.signature.r, vote.signature.vs);
            require(signer == vote.account, NotThatAccountsVote(vote.account));
            if (vote.poisoned) ++count;
            emit ModelJudged(federation, round, signer, vote.poisoned);
        }
        against = count;
    }
}
