// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";
import {ReentrancyGuardTransient} from "@openzeppelin/contracts/utils/ReentrancyGuardTransient.sol";

import {Market} from "../src/Market.sol";
import {Fraud, HandOff, Tally} from "../src/Messages.sol";
import {AwkwardToken} from "./support/AwkwardToken.sol";
import {Example} from "./support/Example.sol";
import {TypedData} from "./support/TypedData.sol";

contract TokensTest is Example {
    AwkwardToken private awkward;

    function newToken() internal override returns (ERC20) {
        awkward = new AwkwardToken(SUPPLY);
        return awkward;
    }

    function test_aStakeMustArriveWhole() public {
        fund(miner, 500);
        expectShortDeposit(500);
        vm.prank(miner);
        market.stake(500);
    }

    function test_aBudgetMustArriveWhole() public {
        fund(POSTER, 10_000);
        expectShortDeposit(10_000);
        vm.prank(POSTER);
        market.open(terms, plan);
    }

    function test_aSponsorsBudgetMustArriveWhole() public {
        terms.poster = signer(2);
        HandOff memory handOff = HandOff({sponsor: POSTER, coordinator: verifiers[0], fee: 1});
        bytes memory signature =
            sign(terms.poster, TypedData.handOff(domain, market.jobId(terms), handOff));
        fund(POSTER, 10_000);
        expectShortDeposit(10_000);
        vm.prank(POSTER);
        market.openHandedOff(terms, plan, handOff, signature);
    }

    function test_aBlockedAccountLocksOnlyItsOwnMoney() public {
        address[5] memory parties = [POSTER, WALLET, CLOSER, verifiers[0], verifiers[1]];
        uint256[5] memory owed = [uint256(10_000 - 158 + 48), 70, 40, 24, 24];
        startLease();
        uint256 start = vm.snapshotState();
        for (uint256 blocked = 0; blocked < parties.length; ++blocked) {
            awkward.refuse(parties[blocked], AwkwardToken.Refusal.Reverts);
            slash(10, 12);
            closeJob();
            for (uint256 i = 0; i < parties.length; ++i) {
                if (i == blocked) expectBlocked(parties[i]);
                market.claim(parties[i]);
                vm.assertEq(token.balanceOf(parties[i]), i == blocked ? 0 : owed[i], "paid");
            }
            vm.assertEq(market.credits(parties[blocked]), owed[blocked], "still owed");
            vm.revertToState(start);
        }
    }

    function test_aBlockedMinerCanStillBeSlashed() public {
        startLease();
        awkward.refuse(miner, AwkwardToken.Refusal.Reverts);
        slash(0, 1);
        expectBlocked(miner);
        vm.prank(miner);
        market.unstake(100);
        assertStake(100, 0);
    }

    function test_aBlockedBurnAddressStopsNeitherASlashNorARefund() public {
        bid.bond = 8000;
        startLease();
        Fraud memory fraud = fraudBy(miner, lease);
        Tally[] memory tallies = verdicts(lease, 2, fraud, 10, 12);
        uint256 start = vm.snapshotState();
        for (uint8 how = 1; how <= uint8(type(AwkwardToken.Refusal).max); ++how) {
            awkward.refuse(BURN, AwkwardToken.Refusal(how));
            market.slash{gas: 1e6}(terms, bid, tallies, fraud);
            vm.prank(POSTER);
            market.close{gas: 1e6}(terms);

            assertStake(100, 0);
            vm.assertEq(market.credits(POSTER), 10_000 - 158 + 48, "refund");
            vm.assertEq(wealth(BURN), 0, "burn address");
            vm.assertEq(token.balanceOf(address(market)), 18_100, "held");
            vm.revertToState(start);
        }
    }

    function test_noTransferLetsTheTokenMoveMoneyAgain() public {
        bid.bond = 8000;
        startLease();
        Fraud memory fraud = fraudBy(miner, lease);
        Tally[] memory tallies = vouchers(lease, 2, 1, 1, true);
        HandOff memory handOff;
        bytes[10] memory calls = [
            abi.encodeCall(market.stake, (0)),
            abi.encodeCall(market.unstake, (0)),
            abi.encodeCall(market.open, (terms, plan)),
            abi.encodeCall(market.openHandedOff, (terms, plan, handOff, "")),
            abi.encodeCall(market.close, (terms)),
            abi.encodeCall(market.redeem, (terms, bid, tallies, true)),
            abi.encodeCall(market.finish, (terms, bid, tallies, 0)),
            abi.encodeCall(market.slash, (terms, bid, tallies, fraud)),
            abi.encodeCall(market.expire, (terms, bid)),
            abi.encodeCall(market.claim, (WALLET))
        ];
        // Each is guarded, so none can be entered from within another.
        for (uint256 i = 0; i < calls.length; ++i) {
            fund(miner, 1);
            awkward.callBack(address(market), calls[i]);
            vm.prank(miner);
            market.stake(1);
            assertKeptOut();
        }

        awkward.callBack(address(market), calls[7]);
        slash(10, 12);
        assertKeptOut();
        awkward.callBack(address(market), calls[9]);
        market.claim(WALLET);
        assertKeptOut();
        vm.assertEq(wealth(WALLET), 70, "paid once");
    }

    function expectShortDeposit(uint256 asked) private {
        awkward.keepToll(1);
        vm.expectRevert(abi.encodeWithSelector(Market.ShortDeposit.selector, asked, asked - 1));
    }

    function expectBlocked(address account) private {
        vm.expectRevert(abi.encodeWithSelector(AwkwardToken.Blocked.selector, account));
    }

    function assertKeptOut() private view {
        bytes4 reason = ReentrancyGuardTransient.ReentrancyGuardReentrantCall.selector;
        vm.assertEq(awkward.answer(), abi.encodePacked(reason), "callback");
    }
}
