// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Bid, HandOff} from "../src/Messages.sol";
import {Example} from "./support/Example.sol";
import {TypedData} from "./support/TypedData.sol";

/// @dev `POSTER` is the sponsor. The third verifier coordinates, for a fee of 1.
contract HandOffTest is Example {
    HandOff private handOff;
    address private coordinator;

    function setUp() public override {
        super.setUp();
        (terms.poster, coordinator) = (signer(2), verifiers[2]);
        handOff = HandOff({sponsor: POSTER, coordinator: coordinator, fee: 1});
        job = TypedData.terms(domain, terms);
        bid.job = job;
        lease = idOf(bid);
        addStake(miner, 600);
    }

    function test_theSponsorPaysAndTheHandOffIsRecorded() public {
        bytes memory signature = consent();
        fund(POSTER, 10_000);
        vm.expectEmit(address(market));
        emit Market.HandedOff(job, POSTER, coordinator, 1);
        vm.prank(POSTER);
        market.openHandedOff(terms, plan, handOff, signature);

        vm.assertEq(escrowOf(job), 10_000, "escrow");
        vm.assertEq(token.balanceOf(POSTER), 0, "sponsor");
        vm.assertTrue(market.isCoordinated(job), "coordinated");
        (address sponsor, address runner, uint128 fee) = market.handOffs(job);
        vm.assertEq(abi.encode(sponsor, runner, fee), abi.encode(handOff), "hand-off");
    }

    function test_onlyTheSponsorSpendsItsAllowance() public {
        fund(POSTER, 10_000);
        bytes memory signature = consent();
        expectNotThePoster(coordinator);
        market.openHandedOff(terms, plan, handOff, signature);
    }

    function test_theJobsKeyMustAgreeToEveryField() public {
        bytes memory signature = consent();
        handOff.fee = 2;
        assertNoConsent(signature);
        (handOff.fee, handOff.coordinator) = (1, verifiers[0]);
        assertNoConsent(signature);
        (handOff.coordinator, handOff.sponsor) = (coordinator, WALLET);
        assertNoConsent(signature);
        (handOff.sponsor, terms.salt) = (POSTER, 0);
        assertNoConsent(signature);
    }

    function test_theCoordinatorIsOneOfTheJobsVerifiers() public {
        handOff.coordinator = verifiers[3];
        assertRefused(abi.encodeWithSelector(Market.BadAccount.selector, verifiers[3]));
    }

    function test_anOpenJobCannotBeGivenAnotherSponsor() public {
        openHandedOff(terms, plan, handOff);
        handOff.sponsor = coordinator;
        assertRefused(abi.encodeWithSelector(Market.JobExists.selector, job));
    }

    function test_theCoordinatorEarnsOnSoundUnitsAndTheSponsorGetsTheRest() public {
        start(coordinator);
        vm.assertEq(market.reserved(job), 1440, "reserved");
        vm.prank(coordinator);
        market.close(terms);
        finish(10, 12);

        assertFees(24, 24, 24 + 10);
        vm.assertEq(market.credits(POSTER), 10_000 - 70 - 72 - 10 - 40, "refund");
        vm.assertEq(wealth(terms.poster), 0, "the job's key");
    }

    function test_theCoordinatorEarnsNothingOnWhatTheSponsorHired() public {
        start(POSTER);
        vm.assertEq(market.reserved(job), 1340, "reserved");
        finish(10, 10);
        assertCredited(70, 20);
    }

    function test_theCoordinatorCannotSpendOnIdleLeases() public {
        nextBid(0);
        start(coordinator);
        vm.assertEq(market.reserved(job), 40, "reserved");
        expire();
        assertCredited(0, 0);
    }

    function test_theCoordinatorCannotSpendWhatThePlanNeedsOnClosingFees() public {
        // At 17 a unit, this plan leaves 55 of the budget: one closing fee.
        plan = 585;
        start(coordinator);
        nextBid(0);
        hireAs(coordinator, terms, bid, sign(miner, lease));
        assertLease(Market.Status.Unknown);
    }

    function test_theSponsorIsCompensatedForTheCoordinatorsFeeOnRedoneWork() public {
        plan = 100;
        start(coordinator);
        slash(10, 12);
        assertFees(24, 24, 10);
        nextBid(100);
        hireBy(coordinator);
        finish(100, 100);
        closeJob();
        vm.assertEq(token.balanceOf(BURN), 500 - 48 - 10 * 14, "burned");
    }

    function test_theJobsKeyAndOtherVerifiersHaveNoPower() public {
        start(coordinator);
        assertNotInCharge(terms.poster);
        assertNotInCharge(verifiers[0]);
    }

    function test_onlyTheSponsorDismisses() public {
        start(coordinator);
        expectNotThePoster(coordinator);
        market.dismiss(terms);
        expectNotThePoster(terms.poster);
        market.dismiss(terms);
    }

    function test_afterADismissalTheSponsorGoesOnAndOpenLeasesKeepTheirTerms() public {
        start(coordinator);
        vm.expectEmit(address(market));
        emit Market.Dismissed(job);
        vm.prank(POSTER);
        market.dismiss(terms);
        vm.assertTrue(!market.isCoordinated(job), "dismissed");
        assertNotInCharge(coordinator);

        finish(10, 10);
        nextBid(90);
        hireBy(POSTER);
        finish(90, 90);
        assertFees(200, 200, 200 + 10);
    }

    function test_theSponsorTakesItsMoneyBackIfTheCoordinatorVanishes() public {
        start(coordinator);
        closeJob();
        expire();
        market.claim(POSTER);
        vm.assertEq(token.balanceOf(POSTER), 10_000 - 40, "refund");
    }

    function start(address hirer) private {
        openHandedOff(terms, plan, handOff);
        hireBy(hirer);
    }

    function hireBy(address hirer) private {
        hireAs(hirer, terms, bid, sign(miner, lease));
        assertLease(Market.Status.Open);
    }

    function consent() private view returns (bytes memory) {
        return sign(terms.poster, TypedData.handOff(domain, job, handOff));
    }

    function assertNoConsent(bytes memory signature) private {
        expectBadSignature(terms.poster);
        vm.prank(handOff.sponsor);
        market.openHandedOff(terms, plan, handOff, signature);
    }

    function assertRefused(bytes memory reason) private {
        bytes memory signature = consent();
        vm.expectRevert(reason);
        vm.prank(handOff.sponsor);
        market.openHandedOff(terms, plan, handOff, signature);
    }

    function assertNotInCharge(address caller) private {
        expectNotThePoster(caller);
        market.hire(terms, new Bid[](0), new bytes[](0));
        expectNotThePoster(caller);
        market.close(terms);
    }

    /// @dev The next call is the caller's.
    function expectNotThePoster(address caller) private {
        vm.expectRevert(abi.encodeWithSelector(Market.NotThePoster.selector, caller, POSTER));
        vm.prank(caller);
    }
}
