// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";

import {Market} from "../../src/Market.sol";
import {Bid, Fraud, Tally, Terms} from "../../src/Messages.sol";
import {RewardToken} from "../../src/RewardToken.sol";
import {Verifiers} from "../../src/Verifiers.sol";
import {Parties} from "./Parties.sol";
import {TypedData} from "./TypedData.sol";

/// @notice One job and one bid, in numbers small enough to check by eye. The bid reserves
/// 100 units at a price of 7 and three fees of 2, and a closing fee of 40. That is 1,340 of the
/// budget of 10,000.
abstract contract Example is Parties {
    uint64 internal constant DEADLINE = START + 1 hours;
    address internal constant POSTER = address(0xA11CE);
    address internal constant WALLET = address(0xB0B);

    address internal miner;
    Terms internal terms;
    uint64 internal plan = 400;
    Bid internal bid;
    bytes32 internal job;
    bytes32 internal lease;

    function setUp() public virtual {
        deploy(newToken());
        miner = signer(1);
        terms = Terms({
            poster: POSTER,
            spec: keccak256("spec"),
            committee: committeeOf(3),
            threshold: 2,
            shards: 4,
            budget: 10_000,
            maxPrice: 10,
            fee: 2,
            deadline: DEADLINE,
            salt: keccak256("job")
        });
        bid = Bid({
            job: 0,
            miner: miner,
            wallet: WALLET,
            price: 7,
            units: 100,
            bond: 500,
            speed: 1e9,
            arithmetic: keccak256("portable"),
            expiry: START + 1 minutes,
            salt: keccak256("bid")
        });
    }

    function newToken() internal virtual returns (ERC20) {
        return new RewardToken(address(this), SUPPLY);
    }

    function useCommittee(address[] memory members, uint8 threshold) internal {
        changeCommittee(members, threshold);
        (terms.committee, terms.threshold) = (members, threshold);
    }

    /// @dev Opens the job, and stakes 100 more than the bond.
    function offer() internal {
        job = openJob(terms, plan);
        bid.job = job;
        lease = idOf(bid);
        addStake(miner, bid.bond + 100);
    }

    function startLease() internal {
        offer();
        hire(terms, bid);
        assertLease(Market.Status.Open);
    }

    /// @dev Makes `bid` and `lease` another bid on the job, with no bond.
    function nextBid(uint64 units) internal {
        (bid.units, bid.bond, bid.salt) = (units, 0, keccak256(abi.encode(bid.salt)));
        lease = idOf(bid);
    }

    function redeem(uint64 earned, uint64 judged) internal {
        market.redeem(terms, bid, vouchers(lease, terms.threshold, earned, judged, false), false);
    }

    /// @dev Every member has proved its replays.
    function finish(uint64 earned, uint64 judged) internal {
        finish(earned, judged, type(uint16).max);
    }

    function finish(uint64 earned, uint64 judged, uint16 proved) internal {
        Tally[] memory tallies = finals(earned, judged, proved);
        vm.prank(CLOSER);
        market.finish(terms, bid, tallies, proved);
    }

    /// @dev The first two members sign, and so earn the fee.
    function slash(uint64 earned, uint64 judged) internal {
        Fraud memory fraud = fraudBy(miner, lease);
        Tally[] memory tallies = verdicts(lease, terms.threshold, fraud, earned, judged);
        vm.prank(CLOSER);
        market.slash(terms, bid, tallies, fraud);
    }

    function expire() internal {
        vm.warp(terms.deadline + WINDOW + 1);
        vm.prank(CLOSER);
        market.expire(terms, bid);
    }

    function voucher(bytes32 id, uint8 member, uint64 earned, uint64 judged, bool isFinal)
        internal
        view
        returns (Tally memory)
    {
        bytes32 digest = TypedData.voucher(domain, id, earned, judged, isFinal);
        return agreeing(terms.committee, member, 1, earned, judged, digest)[0];
    }

    /// @dev The same voucher from each of the first `count` members.
    function vouchers(bytes32 id, uint8 count, uint64 earned, uint64 judged, bool isFinal)
        internal
        view
        returns (Tally[] memory)
    {
        bytes32 digest = TypedData.voucher(domain, id, earned, judged, isFinal);
        return agreeing(terms.committee, 0, count, earned, judged, digest);
    }

    function finals(uint64 earned, uint64 judged, uint16 proved)
        internal
        view
        returns (Tally[] memory)
    {
        bytes32 digest = TypedData.provedVoucher(domain, lease, earned, judged, proved);
        return agreeing(terms.committee, 0, terms.threshold, earned, judged, digest);
    }

    /// @dev The same verdict from each of the first `count` members.
    function verdicts(bytes32 id, uint8 count, Fraud memory fraud, uint64 earned, uint64 judged)
        internal
        view
        returns (Tally[] memory)
    {
        bytes32 digest = TypedData.verdict(domain, id, fraud, earned, judged);
        return agreeing(terms.committee, 0, count, earned, judged, digest);
    }

    function closeJob() internal {
        vm.prank(POSTER);
        market.close(terms);
    }

    function expectBadSignature(address account) internal {
        vm.expectRevert(abi.encodeWithSelector(Verifiers.BadSignature.selector, account));
    }

    function assertStake(uint256 wantedFree, uint256 wantedBonded) internal view {
        (uint128 free, uint128 bonded) = market.stakes(miner);
        vm.assertEq(free, wantedFree, "free stake");
        vm.assertEq(bonded, wantedBonded, "bonded stake");
    }

    function assertLease(Market.Status wanted) internal view {
        vm.assertEq(uint256(leaseStatus(lease)), uint256(wanted), "lease status");
    }

    function assertVouched(uint256 wanted) internal view {
        (, uint64 vouched,) = market.leases(lease);
        vm.assertEq(vouched, wanted, "vouched");
    }

    function assertFees(uint256 first, uint256 second, uint256 third) internal view {
        vm.assertEq(market.credits(verifiers[0]), first, "first member");
        vm.assertEq(market.credits(verifiers[1]), second, "second member");
        vm.assertEq(market.credits(verifiers[2]), third, "third member");
    }

    function assertCredited(uint256 pay, uint256 fee) internal view {
        vm.assertEq(market.credits(WALLET), pay, "pay");
        for (uint256 i = 0; i < terms.committee.length; ++i) {
            vm.assertEq(market.credits(terms.committee[i]), fee, "fee");
        }
    }
}
