// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Arrays} from "@openzeppelin/contracts/utils/Arrays.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {Tally} from "../src/Messages.sol";
import {Example} from "./support/Example.sol";

contract AmountsTest is Example {
    function testFuzz_recordsTheThresholdthHighestVoucher(uint256 seed) public {
        uint8 size = uint8(between(draw(seed, 0), 1, 9));
        useCommittee(committeeOf(size), uint8(between(draw(seed, 1), size / 2 + 1, size)));
        bid.units = between(draw(seed, 2), 1, 20);
        startLease();

        Tally[] memory tallies = someVouchers(seed, between(draw(seed, 3), terms.threshold, size));
        uint256[] memory earned = new uint256[](tallies.length);
        for (uint256 i = 0; i < tallies.length; ++i) {
            earned[i] = tallies[i].earned;
        }
        market.redeem(terms, bid, tallies, false);

        assertVouched(Arrays.sort(earned)[tallies.length - terms.threshold]);
    }

    function testFuzz_vouchersInAnyOrderPayTheHighest(uint8[4] memory counts) public {
        startLease();
        uint256 most = 0;
        for (uint256 i = 0; i < counts.length; ++i) {
            uint64 earned = between(counts[i], 0, 100);
            redeem(earned, 100);
            most = Math.max(most, earned);
            assertVouched(most);
        }
        finish(0, 0);
        vm.assertEq(escrowOf(job), 10_000 - most * 7 - 40, "escrow");
    }

    function testFuzz_slashConservesEveryToken(
        uint64 price,
        uint56 fee,
        uint56 units,
        uint120 bond,
        uint256 seed
    ) public {
        (terms.maxPrice, terms.fee) = (price + uint128(between(draw(seed, 0), 1, 1e18)), fee);
        terms.shards = uint16(between(draw(seed, 1), 0, type(uint16).max));
        terms.budget = (price + 3 * terms.fee) * units + bond / 1000 + 80;
        (bid.price, bid.units, bid.bond, plan) = (price, units, bond, units);
        startLease();
        uint64 redeemed = between(draw(seed, 2), 0, units);
        uint64 judged = between(draw(seed, 3), 0, units);
        uint64 earned = between(draw(seed, 4), 0, judged);
        redeem(redeemed, redeemed);
        slash(earned, judged);
        closeJob();

        vm.assertEq(market.credits(WALLET), earned * bid.price, "pay");
        assertFees(judged * terms.fee, judged * terms.fee, 0);
        assertBondSplit(2 * (judged - earned) * terms.fee + 40);
    }

    function assertBondSplit(uint256 falseWork) private view {
        uint256 spent = market.credits(WALLET) + 2 * market.credits(verifiers[0]) + 40;
        uint256 refund = market.credits(POSTER);
        uint256 compensation = refund + spent - terms.budget;
        vm.assertEq(compensation, Math.min(falseWork, bid.bond), "compensation");
        vm.assertEq(compensation + token.balanceOf(BURN), bid.bond, "bond");
        vm.assertEq(token.balanceOf(address(market)), refund + spent + 100, "held");
        assertStake(100, 0);
    }

    /// @dev Unrelated vouchers from a random choice of `count` members.
    function someVouchers(uint256 seed, uint256 count) private view returns (Tally[] memory shown) {
        shown = new Tally[](count);
        uint256 chosen = 0;
        for (uint8 member = 0; chosen < count; ++member) {
            uint256 chance = draw(seed, 10 + member);
            if (chance % (terms.committee.length - member) >= count - chosen) continue;
            uint64 judged = between(draw(chance, 0), 0, bid.units);
            uint64 earned = between(draw(chance, 1), 0, judged);
            shown[chosen++] = voucher(lease, member, earned, judged, false);
        }
    }
}
