// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Terms} from "../src/Messages.sol";
import {Example} from "./support/Example.sol";
import {TypedData} from "./support/TypedData.sol";

interface FirstMarket {
    function open(Terms calldata terms) external;
}

/// @notice Calls the first release's bytecode through today's interface, so that a changed selector,
/// argument or signed message fails. Only `open` differs, and it takes no money out.
contract FirstMarketTest is Example {
    function setUp() public override {
        super.setUp();
        string memory stored = vm.readFile("../tests/frozen/stored/market-1.json");
        bytes memory code =
            bytes.concat(vm.parseJsonBytes(stored, ".bytecode"), abi.encode(token, WINDOW));
        address first;
        assembly {
            first := create(0, add(code, 32), mload(code))
        }
        (market, domain) = (Market(first), TypedData.domain(block.chainid, first));

        fund(POSTER, 10_000);
        vm.prank(POSTER);
        FirstMarket(first).open(terms);
        job = TypedData.terms(domain, terms);
        bid.job = job;
        lease = idOf(bid);
        addStake(miner, 600);
        hire(terms, bid);
    }

    function test_viewsReadItsJobsLeasesAndStakes() public {
        redeem(10, 12);
        vm.assertEq(escrowOf(job), 8700, "escrow");
        assertLease(Market.Status.Open);
        assertVouched(10);
        assertStake(100, 500);
        assertCredited(70, 24);
    }

    function test_itsRewardsRefundsAndStakesComeOut() public {
        market.redeem(terms, bid, vouchers(lease, 2, 10, 10, true), true);
        closeJob();
        market.claim(WALLET);
        market.claim(POSTER);
        vm.prank(miner);
        market.unstake(600);

        vm.assertEq(token.balanceOf(WALLET), 70, "reward");
        vm.assertEq(token.balanceOf(POSTER), 10_000 - 130, "refund");
        vm.assertEq(token.balanceOf(miner), 600, "stake");
    }

    function test_itsLeasesExpire() public {
        expire();
        assertStake(600, 0);
    }

    function test_itsCheatsAreSlashed() public {
        slash(10, 12);
        assertStake(100, 0);
    }
}
