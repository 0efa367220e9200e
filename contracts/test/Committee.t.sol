// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Tally} from "../src/Messages.sol";
import {Verifiers} from "../src/Verifiers.sol";
import {Example} from "./support/Example.sol";
import {TypedData} from "./support/TypedData.sol";

/// @dev Unless a test changes them, `members` and `peers` replace the first verifier by the fourth.
contract CommitteeTest is Example {
    address[] private members;
    uint8 private threshold = 2;
    string[] private peers = ["/second", "/third", "/fourth"];

    function setUp() public override {
        super.setUp();
        members = [verifiers[1], verifiers[2], verifiers[3]];
    }

    function test_aThresholdReplacesAMember() public {
        assertSeated(0, committeeOf(3), 2);
        bytes[] memory signatures = approvals(3, change(1));
        signatures[0] = "";
        vm.expectEmit(address(market));
        emit Verifiers.CommitteeChanged(1, members, 2);
        market.changeCommittee(members, threshold, peers, signatures);

        assertSeated(1, members, 2);
        vm.assertEq(bytes(market.peerOf(verifiers[3])), "/fourth", "peer");
    }

    function test_aFormerMemberCanStillBeReached() public {
        market.changeCommittee(members, threshold, peers, approvals(2, change(1)));
        changeCommittee(committeeOf(1), 1);
        vm.assertEq(bytes(market.peerOf(verifiers[3])), "/fourth", "peer");
    }

    function test_itIsThePresentThresholdThatCounts() public {
        (members, threshold, peers) = (committeeOf(1), 1, new string[](1));
        bytes memory reason = abi.encodeWithSelector(Verifiers.TooFewTallies.selector, 1, 2);
        assertRefused(approvals(1, change(1)), reason);
    }

    function test_aMemberCannotSignTwice() public {
        bytes[] memory signatures = approvals(1, change(1));
        signatures[1] = signatures[0];
        assertBadSignature(signatures, verifiers[1]);
    }

    function test_aFormerMemberHasNoSay() public {
        changeCommittee(members, 2);
        bytes[] memory signatures = approvals(2, change(2));
        signatures[0] = sign(verifiers[0], change(2));
        assertBadSignature(signatures, verifiers[1]);
    }

    function test_aChangeIsForTheNextEpochOnly() public {
        assertBadSignature(approvals(2, change(0)), verifiers[0]);
        assertBadSignature(approvals(2, change(2)), verifiers[0]);
    }

    function test_aChangeCannotBeReplayedOnceItsSignersAreBack() public {
        bytes[] memory signatures = approvals(2, change(1));
        market.changeCommittee(members, threshold, peers, signatures);
        changeCommittee(committeeOf(3), 2);
        assertSeated(2, committeeOf(3), 2);
        assertBadSignature(signatures, verifiers[0]);
    }

    function test_aChangeCannotBeReplayedFromAnotherMarket() public {
        domain = TypedData.domain(block.chainid, address(token));
        assertBadSignature(approvals(2, change(1)), verifiers[0]);
    }

    function test_theSubmitterCannotAlterAChange() public {
        bytes[] memory signatures = approvals(2, change(1));
        threshold = 3;
        assertBadSignature(signatures, verifiers[0]);
        (threshold, members[2]) = (2, verifiers[4]);
        assertBadSignature(signatures, verifiers[0]);
        (members[2], peers[0]) = (verifiers[3], "/elsewhere");
        assertBadSignature(signatures, verifiers[0]);
    }

    function test_eachMemberHasAPlaceForItsSignatureAndAPeer() public {
        bytes4 reason = Verifiers.LengthMismatch.selector;
        assertRefused(new bytes[](2), abi.encodeWithSelector(reason, 3, 2));
        peers.push("/one too many");
        assertRefused(approvals(2, change(1)), abi.encodeWithSelector(reason, 3, 4));
    }

    function test_thresholdIsAStrictMajorityOfAtMostNine() public {
        for (uint8 size = 0; size <= 10; ++size) {
            (members, peers) = (committeeOf(size), new string[](size));
            for (threshold = 0; threshold <= 11; ++threshold) {
                (uint64 epoch,, uint8 needed) = market.committee();
                if (size <= 9 && threshold > size / 2 && threshold <= size) {
                    changeCommittee(members, threshold);
                    assertSeated(epoch + 1, members, threshold);
                } else {
                    assertRefused(
                        approvals(needed, change(epoch + 1)),
                        abi.encodeWithSelector(Verifiers.BadCommittee.selector, size, threshold)
                    );
                }
            }
        }
    }

    function test_membersAreDistinctAscendingAndAbleToClaim() public {
        members = [verifiers[0], verifiers[1], verifiers[1]];
        assertBadMember(2);
        members = [verifiers[1], verifiers[0], verifiers[2]];
        assertBadMember(1);
        members[0] = address(0);
        assertBadMember(0);
        members[0] = address(market);
        assertBadMember(0);
    }

    function test_theFirstCommitteeIsCheckedToo() public {
        vm.expectRevert(abi.encodeWithSelector(Verifiers.BadCommittee.selector, 3, 1));
        new Market(token, WINDOW, CLOSING_FEE, members, 1, peers);
    }

    function test_newJobsNameTheNewCommittee() public {
        changeCommittee(members, 2);
        job = TypedData.terms(domain, terms);
        vm.expectRevert(abi.encodeWithSelector(Market.NotTheCommittee.selector, job));
        vm.prank(POSTER);
        market.open(terms, plan);

        terms.committee = members;
        startLease();
        finish(10, 10);
        assertCredited(70, 20);
        assertFees(0, 20, 20);
    }

    function test_anOpenLeaseSettlesUnderTheCommitteeThatItBeganWith() public {
        startLease();
        changeCommittee(members, 2);
        Tally[] memory tallies =
            agreeing(members, 0, 2, 10, 10, TypedData.provedVoucher(domain, lease, 10, 10, 7));
        expectBadSignature(verifiers[0]);
        market.finish(terms, bid, tallies, 7);

        finish(10, 10);
        assertCredited(70, 20);
        vm.assertEq(market.credits(verifiers[3]), 0, "newcomer");
    }

    function test_anOpenJobGoesOnHiringAndSlashingUnderItsOwn() public {
        offer();
        changeCommittee(members, 3);
        hire(terms, bid);
        slash(0, 1);
        assertFees(2, 2, 0);
        assertStake(100, 0);
    }

    function change(uint64 epoch) private view returns (bytes32) {
        return TypedData.committee(domain, epoch, members, threshold, peers);
    }

    function assertSeated(uint64 epoch, address[] memory wanted, uint8 needed) private view {
        (uint64 changes, address[] memory seated, uint8 quorum) = market.committee();
        vm.assertEq(
            abi.encode(changes, seated, quorum), abi.encode(epoch, wanted, needed), "committee"
        );
    }

    function assertBadMember(uint256 position) private {
        bytes memory reason = abi.encodeWithSelector(Verifiers.BadMember.selector, position);
        assertRefused(approvals(2, change(1)), reason);
    }

    function assertBadSignature(bytes[] memory signatures, address member) private {
        assertRefused(signatures, abi.encodeWithSelector(Verifiers.BadSignature.selector, member));
    }

    function assertRefused(bytes[] memory signatures, bytes memory reason) private {
        vm.expectRevert(reason);
        market.changeCommittee(members, threshold, peers, signatures);
    }
}
