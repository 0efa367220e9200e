// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Tally} from "../src/Messages.sol";
import {Example} from "./support/Example.sol";

contract SettleTest is Example {
    function test_closeRefundsWhatIsNotReserved() public {
        startLease();
        vm.expectEmit(address(market));
        emit Market.JobClosed(job);
        vm.expectEmit(address(market));
        emit Market.Refunded(job, POSTER, 8660);
        closeJob();

        vm.assertTrue(jobStatus(job) == Market.Status.Closed, "closed");
        vm.assertEq(escrowOf(job), 0, "escrow");
        vm.assertEq(market.credits(POSTER), 8660, "refund");
    }

    function test_aJobClosesOnlyOnce() public {
        offer();
        closeJob();
        vm.expectRevert(abi.encodeWithSelector(Market.JobNotOpen.selector, job));
        closeJob();
    }

    function test_othersCloseOnlyAfterTheDeadline() public {
        offer();
        vm.warp(DEADLINE);
        vm.expectRevert(abi.encodeWithSelector(Market.NotThePoster.selector, this, POSTER));
        market.close(terms);

        vm.warp(DEADLINE + 1);
        market.close(terms);
        vm.assertEq(market.credits(POSTER), 10_000, "refund");
    }

    function test_closingTheJobDoesNotTakeAMinersPay() public {
        startLease();
        closeJob();
        vm.warp(DEADLINE + WINDOW);
        vm.expectEmit(address(market));
        emit Market.Refunded(job, POSTER, 130);
        finish(90, 90);

        assertCredited(630, 180);
        vm.assertEq(market.credits(POSTER), 8790, "refund");
    }

    function test_expireWaitsForTheClaimWindow() public {
        startLease();
        closeJob();
        vm.warp(DEADLINE + WINDOW);
        vm.expectRevert(abi.encodeWithSelector(Market.ClaimWindowOpen.selector, DEADLINE + WINDOW));
        market.expire(terms, bid);
    }

    function test_theLatestDeadlineDoesNotOverflow() public {
        (terms.deadline, terms.budget) = (type(uint64).max, 1e20);
        startLease();
        uint256 until = uint256(type(uint64).max) + WINDOW;
        vm.expectRevert(abi.encodeWithSelector(Market.ClaimWindowOpen.selector, until));
        market.expire(terms, bid);
    }

    function test_expireFreesTheBondAndTheUnspentReserve() public {
        startLease();
        redeem(10, 12);
        vm.expectEmit(address(market));
        emit Market.LeaseClosed(job, lease, Market.Ending.Expired, 10);
        expire();

        assertStake(600, 0);
        assertCredited(70, 0);
        vm.assertEq(escrowOf(job), 10_000 - 70 - 40, "escrow");
        vm.expectRevert(abi.encodeWithSelector(Market.LeaseNotOpen.selector, lease));
        market.expire(terms, bid);
    }

    function test_lateVouchersCountUntilTheLeaseIsExpired() public {
        startLease();
        vm.warp(DEADLINE + 2 * WINDOW);
        redeem(10, 10);
        market.expire(terms, bid);
        assertCredited(70, 0);
    }

    function test_thePosterGetsAllButTheRentBackIfAllOthersVanish() public {
        startLease();
        vm.warp(DEADLINE + WINDOW + 1);
        closeJob();
        vm.prank(POSTER);
        market.expire(terms, bid);
        market.claim(POSTER);
        vm.assertEq(token.balanceOf(POSTER), 10_000 - 40, "refund");
    }

    function test_whoeverClosesALeaseEarnsTheClosingFee() public {
        startLease();
        vm.expectEmit(address(market));
        emit Market.FeePaid(job, lease, CLOSER, 40);
        slash(0, 0);
        nextBid(1);
        hire(terms, bid);
        finish(0, 0);
        vm.assertEq(market.credits(CLOSER), 80, "after a slash and a finish");
        nextBid(0);
        hire(terms, bid);
        expire();
        vm.assertEq(market.credits(CLOSER), 120, "after an expiry");
    }

    function test_aJobThatPaysOnlyFeesStillPaysForClosing() public {
        (terms.maxPrice, bid.price) = (0, 0);
        startLease();
        finish(0, 0);
        vm.assertEq(market.credits(CLOSER), 40, "closing fee");
    }

    function test_claimPaysTheAccountOnceWhoeverCalls() public {
        startLease();
        finish(10, 10);
        vm.expectEmit(address(market));
        emit Market.Claimed(WALLET, 70);
        vm.prank(POSTER);
        market.claim(WALLET);
        market.claim(WALLET);

        vm.assertEq(token.balanceOf(WALLET), 70, "paid");
        vm.assertEq(token.balanceOf(POSTER), 0, "caller");
        assertCredited(0, 20);
    }

    function test_oneAccountInEveryRoleGetsEveryShare() public {
        useCommittee(committeeOf(1), 1);
        miner = verifiers[0];
        (terms.poster, bid.miner, bid.wallet) = (miner, miner, miner);
        startLease();
        finish(30, 40);
        vm.prank(miner);
        market.close(terms);
        vm.assertEq(market.credits(miner), 10_000 - 40, "credit");
    }

    function test_aFreeJobMovesNoTokens() public {
        (terms.budget, terms.maxPrice, terms.fee, bid.price, bid.bond) = (0, 0, 0, 0, 0);
        startLease();
        finish(100, 100);
        closeJob();
        assertCredited(0, 0);
        vm.assertEq(market.credits(CLOSER), 0, "closing fee");
        vm.assertEq(token.balanceOf(address(market)), 100, "only the stake");
    }

    function test_gasDoesNotGrowWithTheWork() public {
        (terms.budget, bid.units, plan) = (1e15, 1e12, 1e12);
        startLease();
        uint256 snapshot = vm.snapshotState();
        uint256 little = gasToFinish(10);
        vm.revertToState(snapshot);
        vm.assertLe(gasToFinish(1e11), little + little / 100, "gas");
    }

    function gasToFinish(uint64 units) private returns (uint256) {
        Tally[] memory tallies = finals(units, units, 7);
        uint256 before = gasleft();
        market.finish(terms, bid, tallies, 7);
        return before - gasleft();
    }
}
