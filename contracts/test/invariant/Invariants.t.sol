// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Cheats} from "../support/Cheats.sol";
import {Handler, Outcome} from "./Handler.sol";

contract InvariantsTest is Cheats {
    struct FuzzSelector {
        address target;
        bytes4[] selectors;
    }

    Handler private handler;

    function setUp() public {
        handler = new Handler();
    }

    /// @dev One function for every promise, because forge plays a campaign for each invariant.
    function invariant_theBooksHold() public view {
        handler.assertTheBooksHold();
    }

    /// @dev Forge calls this at the end of each history.
    function afterInvariant() public {
        handler.assertEveryLeaseCanBeClosed();
        handler.drain();
        invariant_theBooksHold();
        handler.assertEmpty();
    }

    /// @dev Invariants say little if the handler mostly finds nothing to do.
    function test_aFewHistoriesReachEveryOutcome() public {
        uint256[] memory seen = new uint256[](uint256(Outcome.Count));
        uint256 start = vm.snapshotState();
        for (uint256 history = 0; history < 20; ++history) {
            for (uint256 step = 0; step < 100; ++step) {
                handler.act(draw(history, step));
            }
            for (uint256 i = 0; i < seen.length; ++i) {
                seen[i] += handler.seen(Outcome(i));
            }
            afterInvariant();
            vm.revertToState(start);
        }
        for (uint256 i = 0; i < seen.length; ++i) {
            vm.assertLe(2, seen[i], string.concat("times of outcome ", vm.toString(i)));
        }
    }

    function targetContracts() public view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(handler);
    }

    function targetSelectors() public view returns (FuzzSelector[] memory targets) {
        targets = new FuzzSelector[](1);
        targets[0] = FuzzSelector({target: address(handler), selectors: new bytes4[](1)});
        targets[0].selectors[0] = Handler.act.selector;
    }
}
