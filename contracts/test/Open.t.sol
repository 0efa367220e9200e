// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";

import {Market} from "../src/Market.sol";
import {Example} from "./support/Example.sol";
import {TypedData} from "./support/TypedData.sol";

contract OpenTest is Example {
    function test_openEscrowsTheBudget() public {
        job = TypedData.terms(domain, terms);
        fund(POSTER, 10_000);
        vm.warp(DEADLINE);
        vm.expectEmit(address(market));
        emit Market.JobOpened(job, terms);
        vm.prank(POSTER);
        market.open(terms, plan);

        vm.assertTrue(jobStatus(job) == Market.Status.Open, "open");
        vm.assertEq(escrowOf(job), 10_000, "escrow");
        vm.assertEq(token.balanceOf(address(market)), 10_000, "held");
    }

    function test_onlyThePosterSpendsItsAllowance() public {
        fund(POSTER, 10_000);
        vm.expectRevert(abi.encodeWithSelector(Market.NotThePoster.selector, this, POSTER));
        market.open(terms, plan);
    }

    function test_aJobOpensOnlyOnce() public {
        job = openJob(terms, plan);
        assertRefused(abi.encodeWithSelector(Market.JobExists.selector, job));
        closeJob();
        assertRefused(abi.encodeWithSelector(Market.JobExists.selector, job));

        terms.salt = 0;
        vm.assertTrue(openJob(terms, plan) != job, "another salt is another job");
    }

    function test_deadlineMustNotHavePassed() public {
        vm.warp(DEADLINE + 1);
        assertRefused(abi.encodeWithSelector(Market.DeadlinePassed.selector, DEADLINE));
    }

    function test_anyoneCanCheckThePlan() public {
        startLease();
        finish(100, 100);
        (uint64 stated,,) = market.plans(job);
        vm.assertEq(stated, 400, "plan");
    }

    function test_aPlanThatIsTooLongIsNotCutShort() public {
        plan = 2 ** 56;
        bytes4 reason = SafeCast.SafeCastOverflowedUintDowncast.selector;
        assertRefused(abi.encodeWithSelector(reason, 56, plan));
    }

    function test_theCommitteeIsTheNetworks() public {
        terms.threshold = 3;
        assertNotTheCommittee();
        (terms.threshold, terms.committee[2]) = (2, verifiers[3]);
        assertNotTheCommittee();
        terms.committee = committeeOf(2);
        assertNotTheCommittee();
    }

    function assertNotTheCommittee() private {
        job = TypedData.terms(domain, terms);
        assertRefused(abi.encodeWithSelector(Market.NotTheCommittee.selector, job));
    }

    function assertRefused(bytes memory reason) private {
        vm.expectRevert(reason);
        vm.prank(POSTER);
        market.open(terms, plan);
    }
}
