// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Example} from "./support/Example.sol";

/// @dev Two shards plan 100 units each. A unit costs 13 with its fees, and 16 at the maximum price.
/// A verdict of 10 sound units in 12 wastes 48: two members' fees on two units, and a closing fee.
contract CompensationTest is Example {
    function setUp() public override {
        super.setUp();
        (terms.shards, plan, bid.bond) = (2, 200, 5000);
    }

    function test_aSlashAdvancesTheMostThatRedoingCouldCostAndBurnsTheRest() public {
        startLease();
        vm.expectEmit(address(market));
        emit Market.Slashed(job, lease, 2 * 90 * 16 + 48, 2072);
        slash(10, 12);

        vm.assertEq(escrowOf(job), 10_000 - 70 - 88 + 2928, "escrow");
        vm.assertEq(token.balanceOf(BURN), 2072, "burned");
        (,, uint256 idle) = market.plans(job);
        vm.assertEq(idle, 2 * 90 * 16, "idle");
    }

    function test_aPlanThatIsUnderstatedIsAdvancedAsLittle() public {
        plan = 1;
        startLease();
        slash(10, 12);
        work(100);
        assertCompensated(48 + 16);
    }

    function test_plannedWorkIsNotCompensated() public {
        startLease();
        slash(10, 12);
        work(90);
        work(100);
        vm.expectEmit(address(market));
        emit Market.AdvanceBurned(job, 2 * 90 * 16);
        assertCompensated(48);
    }

    function test_redoneWorkIsCompensatedAtWhatItCost() public {
        startLease();
        slash(10, 12);
        work(90);
        work(102);
        assertCompensated(48 + 2 * 13);
    }

    function test_aSlowCheatPaysForAllThatOthersBuiltOnItsOneTask() public {
        startLease();
        slash(10, 11);
        work(90);
        work(100 + 90);
        assertCompensated(44 + 90 * 13);
    }

    function testFuzz_theLengthOfTheLogChangesOnlyTheFeesForJudgingIt(uint8 shown) public {
        uint64 judged = between(shown, 10, 100);
        startLease();
        slash(10, judged);
        work(90);
        work(100 + 50);
        assertCompensated(4 * (judged - 10) + 40 + 50 * 13);
    }

    function test_compensationStopsAtTheBond() public {
        bid.bond = 500;
        startLease();
        slash(10, 12);
        work(290);
        assertCompensated(500);
    }

    function test_aSingleShardMayHaveToRedoWorkToo() public {
        (terms.shards, plan) = (1, 100);
        startLease();
        slash(10, 12);
        work(150);
        assertCompensated(48 + 60 * 13);
    }

    function test_aJobWithNoPlanHasNoWorkPastIt() public {
        plan = 0;
        startLease();
        slash(10, 12);
        work(300);
        assertCompensated(48);
    }

    function test_workThatWasRedoneBeforeTheSlashCounts() public {
        startLease();
        bytes32 salt = bid.salt;
        work(220);
        (bid.units, bid.bond, bid.salt) = (100, 5000, salt);
        lease = idOf(bid);
        slash(0, 1);
        assertCompensated(44 + 20 * 13);
    }

    function test_feesThatNobodyEarnedAreNotCompensated() public {
        startLease();
        slash(10, 12);
        work(190);
        nextBid(50);
        hire(terms, bid);
        redeem(50, 50);
        finish(5, 5, 1);
        assertCompensated(48 + 50 * 7 + 5 * 2);
    }

    function test_aClosedJobKeepsItsAdvanceUntilItsLastLeaseCloses() public {
        startLease();
        slash(10, 12);
        nextBid(200);
        hire(terms, bid);
        closeJob();
        vm.assertEq(escrowOf(job), 2 * 90 * 16, "held back");
        vm.assertEq(token.balanceOf(BURN), 2072, "burned so far");

        finish(200, 200);
        assertKept(48 + 10 * 13);
    }

    function test_aSlashAfterTheJobHasClosedSettlesAtOnce() public {
        startLease();
        closeJob();
        slash(10, 12);
        assertKept(48);
    }

    function test_theAdvancePaysForRedoingWhatTheBudgetCouldNot() public {
        (terms.budget, bid.price) = (3600, 10);
        startLease();
        slash(10, 12);
        work(90);
        work(100 + 90);
        assertCompensated(48 + 90 * 16);
        vm.assertEq(market.credits(POSTER), 3600 - 200 * 16 + 10 * 2 - 2 * 40, "refund");
    }

    function test_theAdvanceDoesNotPayForAPlanThatTheBudgetCouldNot() public {
        terms.budget = 1340;
        startLease();
        slash(0, 0);
        nextBid(101);
        hire(terms, bid);
        assertLease(Market.Status.Unknown);
        work(100);
        assertCompensated(40);
    }

    function test_aPosterCannotPayItselfTheAdvanceAsRent() public {
        (terms.deadline, bid.wallet) = (START + 100 hours, POSTER);
        startLease();
        slash(0, 0);
        // Each lease reserves eight hours' rent and a closing fee.
        for (uint256 i = 0; i < terms.budget / 360; ++i) {
            nextBid(0);
            hire(terms, bid);
            assertLease(Market.Status.Open);
        }
        nextBid(0);
        hire(terms, bid);
        assertLease(Market.Status.Unknown);
        vm.assertLe(360, escrowOf(job), "the escrow would have covered it");
    }

    /// @dev An honest miner is hired for so many units, and does them.
    function work(uint64 units) private {
        nextBid(units);
        hire(terms, bid);
        finish(units, units);
    }

    function assertCompensated(uint256 wanted) private {
        closeJob();
        assertKept(wanted);
    }

    /// @dev Of the one bond that was taken, the poster has this much, and the rest is burned.
    function assertKept(uint256 wanted) private view {
        uint256 paidOut = wealth(POSTER) + wealth(WALLET) + wealth(CLOSER);
        for (uint256 i = 0; i < 3; ++i) {
            paidOut += wealth(verifiers[i]);
        }
        vm.assertEq(paidOut - terms.budget, wanted, "compensation");
        vm.assertEq(token.balanceOf(address(market)), paidOut + 100, "held");
        vm.assertEq(escrowOf(job), 0, "escrow");
    }
}
