// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {MessageHashUtils} from "@openzeppelin/contracts/utils/cryptography/MessageHashUtils.sol";
import {Signature} from "../Types.sol";

/// @notice Who signed an EIP-712 message to one federation on this chain. A bad signature reverts.
library Messages {
    /// @notice The EIP-712 domain separator of a federation.
    function domain(address federation) internal view returns (bytes32) {
        bytes32 kind = keccak256("EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)");
        return keccak256(abi.encode(kind, keccak256("fedledger"), keccak256("1"), block.chainid, federation));
    }

    /// @notice The signer of a node's commitment.
    function committer(bytes32 domain_, uint16 round, bytes32 root, Signature calldata signature)
        internal
        pure
        returns (address)
    {
        bytes32 kind = keccak256("Commitment(uint32 round,bytes32 root)");
        return _signer(domain_, keccak256(abi.encode(kind, round, root)), signature);
    }

    /// @notice The signer of the aggregator's receipt.
    function receiver(bytes32 domain_, uint16 round, uint32 node, bytes32 root, Signature calldata signature)
        internal
        pure
        returns (address)
    {
        bytes32 kind = keccak256("Receipt(uint32 round,uint32 node,bytes32 root)");
        return _signer(domain_, keccak256(abi.encode(kind, round, node, root)), signature);
    }

    function _signer(bytes32 domain_, bytes32 body, Signature calldata signature) private pure returns (address) {
        return ECDSA.recover(MessageHashUtils.toTypedDataHash(domain_, body), signature.r, signature.vs);
    }
}
