// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Example} from "./support/Example.sol";

/// @dev The job lasts 8 hours. An hour's rent is 100 for the bond, and 40 for the slot.
contract RentTest is Example {
    function setUp() public override {
        super.setUp();
        (terms.deadline, terms.budget) = (START + 8 hours, 20_000);
        (bid.bond, bid.expiry) = (2_400_000, terms.deadline);
    }

    function test_aLeaseReservesItsRentUntilTheDeadline() public {
        vm.warp(START + 2 hours);
        startLease();
        vm.assertEq(market.reserved(job), 6 * 140 + 600 + 40, "reserved");
        (,, uint128 reserve) = market.leases(lease);
        vm.assertEq(reserve, market.reserved(job), "reserve");
    }

    function test_aBidWhoseRentTheJobCannotPayIsSkipped() public {
        terms.budget = 8 * 140 + 600 + 40 - 1;
        offer();
        hire(terms, bid);
        assertLease(Market.Status.Unknown);
    }

    function testFuzz_anIdleLeaseCostsInProportionToItsTime(uint8 seed) public {
        uint64 held = between(seed, 0, 7);
        vm.warp(START + 1 hours);
        startLease();
        vm.warp(START + (1 + held) * 1 hours);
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
        assertCredited(8 * 140, 0);
    }

    function test_rentStopsAtEightHoursWorth() public {
        terms.deadline = START + 100 hours;
        startLease();
        vm.warp(START + 90 hours);
        finish(0, 0);
        assertCredited(8 * 140, 0);
    }

    function test_aLargerLeasePaysRentUpToThePriceOfItsUnits() public {
        (terms.deadline, bid.units) = (START + 100 hours, 1000);
        startLease();
        vm.warp(START + 90 hours);
        finish(0, 0);
        assertCredited(1000 * 7, 0);
    }

    function test_aCheatGetsNoRent() public {
        startLease();
        vm.warp(START + 5 hours);
        slash(1, 2);
        vm.assertEq(market.credits(WALLET), 7, "pay");
    }
}
