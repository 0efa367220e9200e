// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Bid, Fraud, Tally} from "../src/Messages.sol";
import {Verifiers} from "../src/Verifiers.sol";
import {Example} from "./support/Example.sol";
import {TypedData} from "./support/TypedData.sol";

contract SlashTest is Example {
    Fraud private fraud;

    function setUp() public override {
        super.setUp();
        startLease();
        fraud = fraudBy(miner, lease);
    }

    function test_slashPaysSoundWorkAndTheMembersThatSigned() public {
        vm.expectEmit(address(market));
        emit Market.Paid(job, lease, 70, 88);
        vm.expectEmit(address(market));
        emit Market.LeaseClosed(job, lease, Market.Ending.Slashed, 10);
        slash(10, 12);

        vm.assertEq(market.credits(WALLET), 70, "pay");
        assertFees(24, 24, 0);
        assertStake(100, 0);
    }

    function test_aMemberEarnsByItsVerdictWhateverItsPosition() public {
        Tally[] memory tallies = verdicts(lease, 2, fraud, 10, 12);
        tallies[1] = verdicts(lease, 3, fraud, 10, 12)[2];
        market.slash(terms, bid, tallies, fraud);
        assertFees(24, 0, 24);
    }

    function test_oneMembersLowCountCannotDecideASlash() public {
        Tally[] memory tallies = verdicts(lease, 2, fraud, 10, 12);
        tallies[1] = verdicts(lease, 2, fraud, 0, 0)[1];
        vm.expectRevert(abi.encodeWithSelector(Market.CountsDiffer.selector, lease));
        market.slash(terms, bid, tallies, fraud);
    }

    function test_aCheatKeepsNothingThatItRedeemedForFalseWork() public {
        redeem(100, 100);
        market.claim(WALLET);
        slash(10, 10);
        vm.assertEq(wealth(WALLET), 70, "pay");
        assertVouched(10);
    }

    function test_theMinersOtherLeasesAreUntouched() public {
        Bid memory other = bid;
        other.bond = 60;
        hire(terms, other);
        slash(0, 1);
        assertStake(40, 60);
        vm.assertTrue(leaseStatus(idOf(other)) == Market.Status.Open, "open");
    }

    function test_aWrongStateAloneIsFraud() public {
        fraud.replayedOutput = fraud.output;
        market.slash(terms, bid, verdicts(lease, 2, fraud, 0, 1), fraud);
        assertStake(100, 0);
    }

    function test_aWrongOutputAloneIsFraud() public {
        fraud.replayedState = fraud.state;
        market.slash(terms, bid, verdicts(lease, 2, fraud, 0, 1), fraud);
        assertStake(100, 0);
    }

    function test_aReplayThatAgreesNeverSlashes() public {
        (fraud.replayedOutput, fraud.replayedState) = (fraud.output, fraud.state);
        vm.expectRevert(abi.encodeWithSelector(Market.ReplayAgrees.selector, lease));
        market.slash(terms, bid, verdicts(lease, 3, fraud, 0, 1), fraud);
    }

    function test_theWholeCommitteeCannotSlashWithoutTheMinersSignature() public {
        fraud.signature = sign(verifiers[0], TypedData.result(domain, lease, fraud));
        expectBadSignature(miner);
        market.slash(terms, bid, verdicts(lease, 3, fraud, 0, 1), fraud);
    }

    function test_needsAThreshold() public {
        vm.expectRevert(abi.encodeWithSelector(Verifiers.TooFewTallies.selector, 1, 2));
        market.slash(terms, bid, verdicts(lease, 1, fraud, 0, 1), fraud);
    }

    function test_replaysMustAgreeWithEachOther() public {
        Fraud memory other = fraud;
        other.replayedOutput = keccak256("a third output");
        Tally[] memory tallies = verdicts(lease, 2, fraud, 0, 1);
        tallies[1] = verdicts(lease, 2, other, 0, 1)[1];
        expectBadSignature(verifiers[1]);
        market.slash(terms, bid, tallies, fraud);
    }

    function test_aBondIsTakenOnlyOnce() public {
        slash(0, 1);
        vm.expectRevert(abi.encodeWithSelector(Market.LeaseNotOpen.selector, lease));
        slash(0, 1);
    }

    function test_aFinishedLeaseCannotBeSlashed() public {
        finish(5, 5);
        vm.expectRevert(abi.encodeWithSelector(Market.LeaseNotOpen.selector, lease));
        slash(0, 1);
    }
}
