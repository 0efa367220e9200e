// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Example} from "./support/Example.sol";

/// @dev The job lasts 100 hours. An hour's rent is 100 for the bond, and 40 for the slot.
contract RentTest is Example {
    function setUp() public override {
        super.setUp();
        (terms.deadline, terms.budget) = (START + 100 hours, 20_000);
        (bid.bond, bid.expiry) = (2_400_000, terms.deadline);
    }

    function test_aLeaseReservesItsRentUntilTheDeadline() public {
        vm.warp(START + 30 hours);
        startLease();
        vm.assertEq(market.reserved(job), 70 * 140 + 600 + 40, "reserved");
        (,, uint64 opened) = market.leases(lease);
        vm.assertEq(opened, START + 30 hours, "opened");
    }

    function test_aBidWhoseRentTheJobCannotPayIsSkipped() public {
        terms.budget = 100 * 140 + 600 + 40 - 1;
        offer();
        hire(terms, bid);
        assertLease(Market.Status.Unknown);
    }

    function testFuzz_anIdleLeaseCostsInProportionToItsTime(uint8 seed) public {
        uint64 held = between(seed, 0, 90);
        vm.warp(START + 10 hours);
        startLease();
        vm.warp(START + (10 + held) * 1 hours);
        finish(0, 0);
        assertCredited(held * 140, 0);
    }

    function test_aSlotWithNoBondHasItsRent() public {
        bid.bond = 0;
        startLease();
        vm.warp(START + 90 minutes);
        finish(0, 0);
        assertCredited(60, 0);
    }

    function test_aFreeJobPaysForTheBondThatItLocks() public {
        (terms.maxPrice, terms.fee, bid.price) = (0, 0, 0);
        startLease();
        vm.warp(START + 2 hours);
        finish(0, 0);
        assertCredited(200, 0);
    }

    function test_aBusyLeasePaysOnlyItsPrice() public {
        startLease();
        vm.warp(START + 2 hours);
        finish(41, 41);
        assertCredited(287, 82);
    }

    function test_rentEndsAtTheDeadline() public {
        startLease();
        expire();
        assertCredited(100 * 140, 0);
    }

    function test_aCheatGetsNoRent() public {
        startLease();
        vm.warp(START + 50 hours);
        slash(1, 2);
        vm.assertEq(market.credits(WALLET), 7, "pay");
    }
}
