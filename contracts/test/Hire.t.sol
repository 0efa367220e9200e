// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Bid} from "../src/Messages.sol";
import {Verifiers} from "../src/Verifiers.sol";
import {Example} from "./support/Example.sol";
import {TypedData} from "./support/TypedData.sol";

contract HireTest is Example {
    uint256 private constant CURVE_ORDER =
        0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141;

    function setUp() public override {
        super.setUp();
        offer();
    }

    function test_hireReservesPayAndFeesAndLocksTheBond() public {
        vm.expectEmit(address(market));
        emit Market.LeaseOpened(job, lease, bid);
        hire(terms, bid);

        vm.assertTrue(leaseStatus(lease) == Market.Status.Open, "open");
        vm.assertEq(escrowOf(job), 8660, "escrow");
        vm.assertEq(market.reserved(job), 1340, "reserved");
        assertStake(100, 500);
    }

    function test_everyLimitIsInclusive() public {
        (bid.price, bid.units, bid.bond, bid.expiry) = (9, 664, 600, DEADLINE);
        vm.warp(DEADLINE);
        hire(terms, bid);

        vm.assertEq(escrowOf(job), 0, "escrow");
        assertStake(0, 600);
    }

    function test_theMaximumPriceMayBeAsked() public {
        bid.price = 10;
        hire(terms, bid);
        vm.assertEq(market.reserved(job), 1640, "reserved");
    }

    function test_onlyThePosterHires() public {
        vm.expectRevert(abi.encodeWithSelector(Market.NotThePoster.selector, this, POSTER));
        market.hire(terms, new Bid[](0), new bytes[](0));
    }

    function test_noHiringForAClosedJob() public {
        closeJob();
        assertReverts(abi.encodeWithSelector(Market.JobNotOpen.selector, job), 0);
    }

    function test_noHiringOnAlteredTerms() public {
        terms.fee = 0;
        bytes32 altered = TypedData.terms(domain, terms);
        assertReverts(abi.encodeWithSelector(Market.JobNotOpen.selector, altered), 0);
    }

    function test_noHiringAfterTheDeadline() public {
        vm.warp(DEADLINE + 1);
        assertReverts(abi.encodeWithSelector(Market.DeadlinePassed.selector, DEADLINE), 0);
    }

    function test_eachBidNeedsASignature() public {
        assertReverts(abi.encodeWithSelector(Verifiers.LengthMismatch.selector, 2, 0), 2);
    }

    function test_skipsABidForAnotherJob() public {
        terms.salt = 0;
        job = openJob(terms, plan);
        assertSkipped();
    }

    function test_skipsAPriceOverTheMaximum() public {
        bid.price = 11;
        assertSkipped();
    }

    function test_skipsAWalletThatCouldNotBePaid() public {
        bid.wallet = address(0);
        assertSkipped();
        bid.wallet = address(market);
        assertSkipped();
    }

    function test_skipsAnExpiredBid() public {
        vm.warp(bid.expiry + 1);
        assertSkipped();
    }

    function test_skipsABondOverTheFreeStake() public {
        bid.bond = 601;
        assertSkipped();
    }

    function test_skipsAReserveOverTheEscrow() public {
        bid.units = 767;
        assertSkipped();
    }

    function test_skipsTheLargestNumbersWithoutOverflow() public {
        (bid.price, bid.units) = (type(uint128).max, type(uint64).max);
        assertSkipped();
        (terms.maxPrice, terms.fee) = (type(uint128).max, type(uint128).max);
        terms.deadline = type(uint64).max;
        offer();
        assertSkipped();
    }

    function test_skipsABidThatWasUsed() public {
        addStake(miner, 1000);
        hire(terms, bid);
        assertSkipped();
        finish(0, 0);
        assertSkipped();
    }

    function test_skipsForgedAndMalformedSignatures() public {
        assertSkipped(sign(signer(2), lease));
        assertSkipped("");
        (uint8 v, bytes32 r, bytes32 s) = vm.sign(keys[miner], lease);
        assertSkipped(abi.encodePacked(r, CURVE_ORDER - uint256(s), 55 - v));
    }

    function test_nobodySignsForTheZeroAddress() public {
        (bid.miner, bid.bond) = (address(0), 0);
        assertSkipped(new bytes(65));
    }

    function test_aSkippedBidCanBeHiredLater() public {
        bid.bond = 700;
        assertSkipped();
        addStake(miner, 100);
        hire(terms, bid);
        assertStake(0, 700);
    }

    function test_aSkippedBidDoesNotSinkTheBatch() public {
        Bid[] memory bids = new Bid[](3);
        bytes[] memory signatures = new bytes[](3);
        uint128[3] memory bonds = [uint128(400), 300, 200];
        for (uint256 i = 0; i < 3; ++i) {
            bids[i] = bid;
            bids[i].bond = bonds[i];
            signatures[i] = sign(miner, idOf(bids[i]));
        }
        vm.prank(POSTER);
        market.hire(terms, bids, signatures);

        vm.assertTrue(leaseStatus(idOf(bids[1])) == Market.Status.Unknown, "skipped");
        vm.assertEq(escrowOf(job), 7320, "two reserves");
        assertStake(0, 600);
    }

    function assertReverts(bytes memory reason, uint256 bids) private {
        vm.expectRevert(reason);
        vm.prank(POSTER);
        market.hire(terms, new Bid[](bids), new bytes[](0));
    }

    function assertSkipped() private {
        assertSkipped(sign(miner, idOf(bid)));
    }

    function assertSkipped(bytes memory signature) private {
        lease = idOf(bid);
        (uint128 free, uint128 bonded) = market.stakes(miner);
        (uint256 escrow, Market.Status status) = (escrowOf(job), leaseStatus(lease));
        vm.expectEmit(address(market));
        emit Market.BidSkipped(job, lease);
        hireAs(POSTER, terms, bid, signature);

        vm.assertTrue(leaseStatus(lease) == status, "status");
        vm.assertEq(escrowOf(job), escrow, "escrow");
        assertStake(free, bonded);
    }
}
