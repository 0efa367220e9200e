// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Tally} from "../src/Messages.sol";
import {Verifiers} from "../src/Verifiers.sol";
import {Example} from "./support/Example.sol";

contract RedeemTest is Example {
    function setUp() public override {
        super.setUp();
        startLease();
    }

    function test_redeemRecordsTheCountAndPaysNothingYet() public {
        vm.expectEmit(address(market));
        emit Market.Vouched(job, lease, 10);
        redeem(10, 12);

        assertLease(Market.Status.Open);
        assertVouched(10);
        assertCredited(0, 0);
        assertStake(100, 500);
    }

    function test_oneMemberNeitherRaisesNorHoldsBackTheCount() public {
        Tally[] memory tallies = vouchers(lease, 3, 10, 10, false);
        tallies[0] = voucher(lease, 0, 100, 100, false);
        market.redeem(terms, bid, tallies, false);
        assertVouched(10);

        tallies = vouchers(lease, 3, 20, 20, false);
        tallies[0] = voucher(lease, 0, 0, 0, false);
        market.redeem(terms, bid, tallies, false);
        assertVouched(20);
    }

    function test_finalVouchersCloseTheLease() public {
        redeem(10, 10);
        vm.expectEmit(address(market));
        emit Market.Paid(job, lease, 280, 340);
        vm.expectEmit(address(market));
        emit Market.LeaseClosed(job, lease, Market.Ending.Finished, 40);
        finish(40, 50);

        assertLease(Market.Status.Closed);
        vm.assertEq(escrowOf(job), 10_000 - 280 - 340, "escrow");
        vm.assertEq(market.reserved(job), 0, "reserved");
        assertCredited(280, 100);
        assertStake(600, 0);
    }

    function test_membersThatLostTheirBooksTakeNothingBack() public {
        redeem(100, 100);
        finish(5, 5);
        assertCredited(700, 10);
    }

    function test_membersThatFoundFaultOverruleWhatWasRedeemed() public {
        redeem(100, 100);
        finish(5, 6);
        assertCredited(35, 12);
        assertStake(600, 0);
    }

    function test_aMinerLeavesAtNoCost() public {
        finish(0, 0);
        assertStake(600, 0);
        vm.assertEq(escrowOf(job), 10_000 - 40, "escrow");
    }

    function test_onlyProvedMembersEarnTheFee() public {
        vm.expectEmit(address(market));
        emit Market.FeePaid(job, lease, verifiers[2], 24);
        finish(10, 12, 1 + 4);
        assertFees(24, 0, 24);
        vm.assertEq(escrowOf(job), 10_000 - 70 - 48 - 40, "escrow");
    }

    function test_finalVouchersThatNameNoMemberPayNone() public {
        market.redeem(terms, bid, vouchers(lease, 3, 10, 12, true), true);
        assertLease(Market.Status.Closed);
        assertCredited(70, 0);
    }

    function testFuzz_theSubmitterCannotChooseWhoIsProved(uint16 signed, uint16 claimed) public {
        vm.assume(signed != claimed);
        Tally[] memory tallies = finals(10, 12, signed);
        expectBadSignature(verifiers[0]);
        market.finish(terms, bid, tallies, claimed);
    }

    function test_oneMemberCannotNameItselfProved() public {
        Tally[] memory tallies = finals(10, 12, 1 + 2);
        tallies[1] = finals(10, 12, 1)[1];
        expectBadSignature(verifiers[1]);
        market.finish(terms, bid, tallies, 1 + 2);
    }

    function test_finalVouchersMustAgree() public {
        bytes memory reason = abi.encodeWithSelector(Market.CountsDiffer.selector, lease);
        Tally[] memory tallies = vouchers(lease, 2, 10, 12, true);
        tallies[1] = voucher(lease, 1, 0, 12, true);
        assertRefused(tallies, true, reason);
        tallies[1] = voucher(lease, 1, 10, 11, true);
        assertRefused(tallies, true, reason);
    }

    function test_needsAThreshold() public {
        bytes memory reason = abi.encodeWithSelector(Verifiers.TooFewTallies.selector, 1, 2);
        assertRefused(vouchers(lease, 1, 10, 10, false), false, reason);
        assertRefused(vouchers(lease, 1, 10, 10, true), true, reason);
    }

    function test_eachMemberCountsOnceAndInOrder() public {
        Tally[] memory tallies = vouchers(lease, 2, 10, 10, false);
        Tally memory first = tallies[0];
        tallies[0] = tallies[1];
        assertRefused(tallies, false, abi.encodeWithSelector(Verifiers.BadMember.selector, 1));
        tallies[1] = first;
        assertRefused(tallies, false, abi.encodeWithSelector(Verifiers.BadMember.selector, 0));
        tallies[1].member = 3;
        assertRefused(tallies, false, abi.encodeWithSelector(Verifiers.BadMember.selector, 3));
    }

    function test_countsStayWithinTheLease() public {
        bytes memory reason = abi.encodeWithSelector(Market.BadCount.selector, 11, 10, 100);
        assertRefused(vouchers(lease, 2, 11, 10, false), false, reason);
        reason = abi.encodeWithSelector(Market.BadCount.selector, 10, 101, 100);
        assertRefused(vouchers(lease, 2, 10, 101, false), false, reason);
    }

    function test_aMemberCannotSignForAnother() public {
        Tally[] memory tallies = vouchers(lease, 2, 10, 10, false);
        tallies[1].signature = tallies[0].signature;
        expectBadSignature(verifiers[1]);
        market.redeem(terms, bid, tallies, false);
    }

    function test_aCommitteeOfAnotherJobHasNoSay() public {
        useCommittee(committeeOf(1), 1);
        bytes32 other = openJob(terms, plan);
        bytes memory reason = abi.encodeWithSelector(Market.WrongJob.selector, other, job);
        assertRefused(vouchers(lease, 1, 10, 10, false), false, reason);
    }

    function test_anAlteredBidIsNoLease() public {
        bid.wallet = address(this);
        bytes memory reason = abi.encodeWithSelector(Market.LeaseNotOpen.selector, idOf(bid));
        assertRefused(vouchers(idOf(bid), 2, 10, 10, false), false, reason);
    }

    function test_aClosedLeasePaysNoMore() public {
        finish(10, 10);
        bytes memory reason = abi.encodeWithSelector(Market.LeaseNotOpen.selector, lease);
        assertRefused(vouchers(lease, 2, 20, 20, false), false, reason);
        assertRefused(vouchers(lease, 2, 10, 10, true), true, reason);
    }

    function assertRefused(Tally[] memory tallies, bool isFinal, bytes memory reason) private {
        vm.expectRevert(reason);
        market.redeem(terms, bid, tallies, isFinal);
    }
}
