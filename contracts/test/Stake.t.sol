// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {IERC20Errors} from "@openzeppelin/contracts/interfaces/draft-IERC6093.sol";
import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";

import {Market} from "../src/Market.sol";
import {Example} from "./support/Example.sol";

contract StakeTest is Example {
    address private constant OWNER = address(0xC01D);

    function test_deployment() public view {
        vm.assertTrue(address(market.TOKEN()) == address(token), "token");
        vm.assertEq(market.CLAIM_WINDOW(), WINDOW, "window");
        vm.assertEq(market.CLOSING_FEE(), CLOSING_FEE, "closing fee");
        vm.assertEq(market.VERSION(), 2, "version");
        vm.assertEq(token.totalSupply(), SUPPLY, "supply");
        vm.assertEq(token.balanceOf(address(this)), SUPPLY, "holder");
        vm.assertEq(token.decimals(), 18, "decimals");
        vm.assertEq(keccak256(bytes(token.symbol())), keccak256("TBID"), "symbol");
    }

    function test_deploymentNeedsATokenContract() public {
        vm.expectRevert(abi.encodeWithSelector(Market.NotAToken.selector, WALLET));
        new Market(IERC20(WALLET), WINDOW, CLOSING_FEE, terms.committee, 2, new string[](3));
    }

    function test_stakeAddsUp() public {
        addStake(miner, 30);
        fund(miner, 12);
        vm.expectEmit(address(market));
        emit Market.Staked(miner, 12);
        vm.prank(miner);
        market.stake(12);

        assertStake(42, 0);
        vm.assertEq(token.balanceOf(address(market)), 42, "held");
    }

    function test_stakeNeedsTheTokens() public {
        fund(miner, 5);
        bytes4 reason = IERC20Errors.ERC20InsufficientAllowance.selector;
        vm.expectRevert(abi.encodeWithSelector(reason, market, 5, 6));
        vm.prank(miner);
        market.stake(6);
    }

    function test_unstakeTakesAllThatIsFree() public {
        startLease();
        vm.expectEmit(address(market));
        emit Market.Unstaked(miner, 100);
        vm.prank(miner);
        market.unstake(100);

        assertStake(0, 500);
        vm.assertEq(token.balanceOf(miner), 100, "returned");
    }

    function test_unstakeCannotTakeABond() public {
        startLease();
        vm.expectRevert(abi.encodeWithSelector(Market.InsufficientStake.selector, miner, 100, 101));
        vm.prank(miner);
        market.unstake(101);
    }

    function test_anOwnerStakesForAMinerThatOnlySigns() public {
        vm.expectEmit(address(market));
        emit Market.OwnerChanged(miner, OWNER);
        changeOwner(miner, OWNER);
        fund(OWNER, 500);
        vm.prank(OWNER);
        market.stakeFor(miner, 500);
        bid.job = openJob(terms, plan);
        lease = idOf(bid);
        hire(terms, bid);
        assertStake(0, 500);

        finish(10, 10);
        vm.prank(OWNER);
        market.unstakeFor(miner, 500);
        vm.assertEq(token.balanceOf(OWNER), 500, "owner");
        vm.assertEq(wealth(miner), 0, "miner");
    }

    function test_aMinerIsItsOwnOwnerAtFirst() public {
        addStake(miner, 30);
        vm.assertEq(market.ownerOf(miner), miner, "owner");
        assertPowerless(OWNER, miner);
    }

    function test_aMinersKeyCannotTakeBackWhatItGaveAway() public {
        addStake(miner, 30);
        changeOwner(miner, OWNER);
        assertPowerless(miner, OWNER);
        expectNotTheOwner(miner, OWNER);
        market.unstake(1);
    }

    function test_anOwnerPassesTheStakeOn() public {
        addStake(miner, 30);
        changeOwner(miner, OWNER);
        changeOwner(OWNER, WALLET);
        assertPowerless(OWNER, WALLET);
        vm.prank(WALLET);
        market.unstakeFor(miner, 30);
        vm.assertEq(token.balanceOf(WALLET), 30, "new owner");
    }

    function test_anOwnerMustBeAbleToWithdraw() public {
        vm.expectRevert(abi.encodeWithSelector(Market.BadAccount.selector, address(0)));
        changeOwner(miner, address(0));
        vm.expectRevert(abi.encodeWithSelector(Market.BadAccount.selector, market));
        changeOwner(miner, address(market));
    }

    function changeOwner(address caller, address owner) private {
        vm.prank(caller);
        market.changeOwner(miner, owner);
    }

    function assertPowerless(address caller, address owner) private {
        expectNotTheOwner(caller, owner);
        market.unstakeFor(miner, 1);
        expectNotTheOwner(caller, owner);
        market.stakeFor(miner, 0);
        expectNotTheOwner(caller, owner);
        market.changeOwner(miner, caller);
    }

    /// @dev The next call is the caller's.
    function expectNotTheOwner(address caller, address owner) private {
        vm.expectRevert(abi.encodeWithSelector(Market.NotTheOwner.selector, caller, owner));
        vm.prank(caller);
    }
}
