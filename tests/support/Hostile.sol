// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

/// @notice An account that makes any call it is asked to, and when paid either reverts or makes the same call again.
contract Hostile {
    bool private immutable _reverts;
    address private _target;
    bytes private _call;

    constructor(bool reverts) {
        _reverts = reverts;
    }

    function forward(address target, bytes calldata data) external payable {
        (_target, _call) = (target, data);
        (bool done, bytes memory reason) = target.call{value: msg.value}(data);
        if (!done) {
            assembly {
                revert(add(reason, 32), mload(reason))
            }
        }
    }

    receive() external payable {
        require(!_reverts);
        (bool paidTwice,) = _target.call(_call);
        paidTwice;
    }
}
