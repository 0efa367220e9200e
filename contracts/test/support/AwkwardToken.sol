// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";

/// @notice A token that can be told to keep a toll, to block an address, or to call back.
contract AwkwardToken is ERC20 {
    enum Refusal {
        None,
        Reverts,
        ReturnsFalse,
        UsesAllGas
    }

    uint256 private toll;
    mapping(address account => Refusal) private refusals;
    address private target;
    bytes private callback;
    /// @notice What the last callback returned, or why it failed.
    bytes public answer;

    error Blocked(address account);

    constructor(uint256 supply) ERC20("Awkward", "AWK") {
        _mint(msg.sender, supply);
    }

    function keepToll(uint256 amount) external {
        toll = amount;
    }

    function refuse(address recipient, Refusal how) external {
        refusals[recipient] = how;
    }

    /// @notice Makes this call once, in the middle of the next transfer.
    function callBack(address account, bytes calldata data) external {
        (target, callback, answer) = (account, data, "");
    }

    function transfer(address recipient, uint256 amount) public override returns (bool) {
        Refusal how = refusals[recipient];
        if (how == Refusal.Reverts) revert Blocked(recipient);
        if (how == Refusal.UsesAllGas) {
            assembly {
                invalid()
            }
        }
        return how == Refusal.None && super.transfer(recipient, amount);
    }

    function _update(address from, address to, uint256 amount) internal override {
        address called = target;
        if (called != address(0)) {
            target = address(0);
            (bool succeeded, bytes memory returned) = called.call(callback);
            answer = succeeded ? bytes("succeeded") : returned;
        }
        super._update(from, to, amount);
        if (toll > 0) super._update(to, address(0), toll);
    }
}
