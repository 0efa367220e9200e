// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {Market} from "../../src/Market.sol";
import {Bid, Fraud, Tally, Terms} from "../../src/Messages.sol";
import {RewardToken} from "../../src/RewardToken.sol";
import {TypedData} from "../support/TypedData.sol";
import {Books} from "./Books.sol";

/// @notice What a history can come to. The last is only there to count the others.
enum Outcome {
    Unstaked,
    OwnerChanged,
    CommitteeChanged,
    FreeJob,
    HugeJob,
    Hired,
    HiredByCoordinator,
    HiredOnAnAdvance,
    Skipped,
    Dismissed,
    Redeemed,
    Finished,
    FinishedBelowWhatWasRedeemed,
    Slashed,
    SlashedBelowWhatWasRedeemed,
    Expired,
    RentPaid,
    RedoneAfterASlash,
    EndedAfterJobClosed,
    EndedUnderAFormerCommittee,
    ClosedEarly,
    ClosedByStranger,
    AdvanceBurned,
    Claimed,
    StrangerRefused,
    Count
}

/// @notice Plays every party at random. The committee signs any count within a lease, so the books
/// must hold however it errs. The market must accept every call but a stranger's.
contract Handler is Books {
    /// @dev Amounts of this size use up a good part of the largest supply that the market allows.
    uint128 private constant HUGE = 2 ** 106;

    mapping(Outcome => uint256) public seen;
    address private jobKey = signer(3);
    uint256 private seed;
    uint160 private accounts = 0x100000;

    /// @dev Undoes a trial that has succeeded.
    error Closable();

    constructor() {
        deploy(new RewardToken(address(this), SUPPLY));
        payees = verifiers;
        payees.push(CLOSER);
        for (uint256 key = 1; key <= 2; ++key) {
            address miner = signer(key);
            miners.push(miner);
            stakes[miner].owner = miner;
            stake(miner, key == 1 ? 50_000 : 50_000 * HUGE);
        }
    }

    /// @dev One entry point, so that the weights are set here: most calls need an open lease.
    function act(uint256 entropy) external {
        seed = draw(seed, entropy);
        uint256 roll = pick(0, 31);
        if (roll < 1 || jobs.length == 0) open();
        else if (roll < 10) bid();
        else if (roll < 22) settle();
        else if (roll < 23) close(anyJob());
        else if (roll < 24) dismiss(anyJob());
        else if (roll < 25) stake(anyMiner(), pick(0, 20_000));
        else if (roll < 26) unstake(anyMiner(), pick(0, 60));
        else if (roll < 27) changeOwner(anyMiner());
        else if (roll < 28) reseat();
        else if (roll < 29) claimAny();
        else if (roll < 30) trespass(anyJob(), anyMiner());
        else vm.warp(block.timestamp + pick(1, oneIn(3) ? 2 * WINDOW : 20 minutes));
    }

    /// @notice Tries the dearest finish and the dearest slash on each open lease, and undoes them.
    function assertEveryLeaseCanBeClosed() external {
        for (uint256 i = 0; i < 2 * leases.length; ++i) {
            try this.tryClosing(i / 2, i % 2 == 0) {}
            catch (bytes memory reason) {
                vm.assertEq(reason, abi.encodePacked(Closable.selector), "closing");
            }
        }
    }

    function tryClosing(uint256 position, bool isCheat) external {
        uint64 units = leases[position].bid.units;
        if (isCheat) slash(leases[position], 0, units);
        else finish(leases[position], units, units, type(uint16).max);
        revert Closable();
    }

    /// @notice Lets time pass and takes everything out, with no signature from anyone.
    function drain() external {
        vm.warp(block.timestamp + 2 ** 51);
        for (uint256 i = 0; i < jobs.length; ++i) {
            close(jobs[i]);
        }
        while (leases.length > 0) {
            end(leases.length - 1, Market.Ending.Expired);
        }
        for (uint256 i = 0; i < jobs.length; ++i) {
            claim(jobs[i].handOff.sponsor);
        }
        for (uint256 i = 0; i < payees.length; ++i) {
            if (unclaimed[payees[i]] > 0) claim(payees[i]);
        }
        for (uint256 i = 0; i < miners.length; ++i) {
            unstake(miners[i], 100);
        }
    }

    // Stakes, claims and the committee.

    function stake(address miner, uint128 amount) private {
        address owner = stakes[miner].owner;
        fund(owner, amount);
        vm.prank(owner);
        if (owner == miner) market.stake(amount);
        else market.stakeFor(miner, amount);
        stakes[miner].staked += amount;
    }

    function unstake(address miner, uint256 percent) private {
        (uint128 free,) = market.stakes(miner);
        uint128 amount = uint128(Math.mulDiv(free, percent, 100));
        address owner = stakes[miner].owner;
        uint256 before = token.balanceOf(owner);
        vm.prank(owner);
        if (owner == miner) market.unstake(amount);
        else market.unstakeFor(miner, amount);
        check(token.balanceOf(owner) == before + amount, "a stake goes to its owner");
        stakes[miner].staked -= amount;
        note(Outcome.Unstaked, amount > 0 && percent < 100);
    }

    function changeOwner(address miner) private {
        address owner = oneIn(4) ? miner : newAccount();
        vm.prank(stakes[miner].owner);
        market.changeOwner(miner, owner);
        stakes[miner].owner = owner;
        note(Outcome.OwnerChanged, owner != miner);
    }

    function reseat() private {
        uint64 size = pick(1, oneIn(4) ? 9 : 3);
        uint256 first = pick(0, 10 - size);
        address[] memory members = new address[](size);
        for (uint256 i = 0; i < size; ++i) {
            members[i] = verifiers[first + i];
        }
        changeCommittee(members, uint8(pick(size / 2 + 1, size)));
        note(Outcome.CommitteeChanged, true);
    }

    function claimAny() private {
        address account = oneIn(2) ? anyJob().handOff.sponsor : payees[pick(0, 999) % payees.length];
        note(Outcome.Claimed, claim(account) > 0);
    }

    /// @dev The keys that come closest to having power try to use it.
    function trespass(JobEntry storage job, address miner) private {
        if (stakes[miner].owner != miner) {
            refuse(miner, abi.encodeCall(market.unstake, (1)));
            refuse(miner, abi.encodeCall(market.changeOwner, (miner, miner)));
        }
        if (job.handOff.coordinator == address(0) || !isHiring(job)) return;
        address caller = job.isCoordinated ? job.terms.poster : job.handOff.coordinator;
        refuse(caller, abi.encodeCall(market.close, (job.terms)));
        refuse(caller, abi.encodeCall(market.dismiss, (job.terms)));
        refuse(caller, abi.encodeCall(market.hire, (job.terms, new Bid[](0), new bytes[](0))));
    }

    function refuse(address caller, bytes memory data) private {
        vm.prank(caller);
        (bool succeeded,) = address(market).call(data);
        check(!succeeded, "a stranger is refused");
        note(Outcome.StrangerRefused, true);
    }

    // Jobs.

    function open() private {
        JobEntry storage job = jobs.push();
        Terms memory terms;
        (, terms.committee, terms.threshold) = market.committee();
        terms.shards = uint16(oneIn(8) ? type(uint16).max : pick(0, 5));
        terms.deadline = uint64(block.timestamp);
        terms.deadline += oneIn(16) ? 2 ** 50 : pick(0, oneIn(4) ? WINDOW : 2 hours);
        terms.salt = bytes32(seed);
        uint128 scale = oneIn(8) ? 0 : oneIn(5) ? HUGE : 1;
        note(scale == 0 ? Outcome.FreeJob : Outcome.HugeJob, scale != 1);
        (terms.maxPrice, terms.fee) = (pick(0, 50) * scale, pick(0, 5) * scale);
        job.plan = oneIn(6) ? 0 : pick(1, oneIn(2) ? 100 : 400);
        // Budgets are near the plan's cost or far below, so an advance is often all that is left.
        terms.budget = pick(0, 3000) * scale;
        if (!oneIn(3)) terms.budget += job.plan * (terms.maxPrice + 2 * terms.fee);

        job.handOff.sponsor = newAccount();
        job.isCoordinated = oneIn(3);
        terms.poster = job.isCoordinated ? jobKey : job.handOff.sponsor;
        job.terms = terms;
        if (job.isCoordinated) {
            job.handOff.coordinator = terms.committee[pick(0, 99) % terms.committee.length];
            job.handOff.fee = pick(0, 3) * scale;
            job.id = openHandedOff(terms, job.plan, job.handOff);
        } else {
            job.id = openJob(terms, job.plan);
        }
    }

    function dismiss(JobEntry storage job) private {
        vm.prank(job.handOff.sponsor);
        market.dismiss(job.terms);
        note(Outcome.Dismissed, job.isCoordinated);
        job.isCoordinated = false;
    }

    function close(JobEntry storage job) private {
        if (jobStatus(job.id) != Market.Status.Open) return;
        bool isEarly = block.timestamp <= job.terms.deadline;
        uint256 before = token.balanceOf(BURN);
        if (isEarly) vm.prank(inCharge(job));
        market.close(job.terms);
        uint256 burned = token.balanceOf(BURN) - before;
        job.burned += burned;
        note(isEarly ? Outcome.ClosedEarly : Outcome.ClosedByStranger, true);
        note(Outcome.AdvanceBurned, burned > 0);
    }

    /// @dev Bids on the newest job. Some bids ask for too much.
    function bid() private {
        JobEntry storage job = jobs[jobs.length - 1];
        if (!isHiring(job)) {
            if (!oneIn(4)) close(job);
            return open();
        }
        Bid memory offer;
        (offer.job, offer.miner, offer.wallet) = (job.id, anyMiner(), newAccount());
        offer.price = job.terms.maxPrice * pick(0, 10) / 10 + (oneIn(8) ? 1 : 0);
        offer.units = oneIn(job.forfeited > 0 ? 3 : 16) ? mostUnits(job, offer) : pick(0, 100);
        offer.bond =
            pick(0, 5000) * (job.terms.budget >= HUGE && offer.miner == miners[1] ? HUGE : 1);
        offer.expiry = job.terms.deadline;

        bytes32 id = idOf(offer);
        address hirer = inCharge(job);
        uint256 before = escrowOf(job.id);
        hireAs(hirer, job.terms, offer, sign(offer.miner, id));
        if (leaseStatus(id) != Market.Status.Open) return note(Outcome.Skipped, true);

        LeaseEntry storage lease = leases.push();
        (lease.id, lease.job, lease.bid) = (id, jobs.length - 1, offer);
        lease.isCoordinated = hirer != job.handOff.sponsor;
        lease.reserve = before - escrowOf(job.id);
        job.reserved += lease.reserve;
        stakes[offer.miner].bonded += offer.bond;
        check(offer.price <= job.terms.maxPrice, "no price is over the maximum");
        note(lease.isCoordinated ? Outcome.HiredByCoordinator : Outcome.Hired, true);
        (,, uint256 idle) = market.plans(job.id);
        note(Outcome.HiredOnAnAdvance, before - lease.reserve < idle);
    }

    // Leases.

    function settle() private {
        if (leases.length == 0) return bid();
        uint256 position = pick(0, 999) % leases.length;
        LeaseEntry storage lease = leases[position];
        bool isLate = block.timestamp > jobs[lease.job].terms.deadline + WINDOW;
        if (isLate && oneIn(2)) end(position, Market.Ending.Expired);
        else if (oneIn(3)) redeem(lease);
        else end(position, oneIn(3) ? Market.Ending.Slashed : Market.Ending.Finished);
    }

    function redeem(LeaseEntry storage lease) private {
        (uint64 earned, uint64 judged) = anyCounts(lease);
        bytes32 digest = TypedData.voucher(domain, lease.id, earned, judged, false);
        market.redeem(
            jobs[lease.job].terms, lease.bid, signed(lease, earned, judged, digest), false
        );
        if (earned > lease.redeemed) lease.redeemed = earned;
        note(Outcome.Redeemed, true);
    }

    function end(uint256 position, Market.Ending ending) private {
        LeaseEntry storage lease = leases[position];
        JobEntry storage job = jobs[lease.job];
        Closing memory closing =
            Closing({ending: ending, earned: lease.redeemed, judged: 0, paid: 0});
        uint256 before = token.balanceOf(BURN);
        if (ending == Market.Ending.Expired) {
            vm.prank(CLOSER);
            market.expire(job.terms, lease.bid);
            note(Outcome.Expired, true);
        } else {
            closeByCommittee(lease, closing);
        }
        uint256 burned = token.balanceOf(BURN) - before;
        job.burned += burned;

        note(Outcome.AdvanceBurned, burned > 0 && ending != Market.Ending.Slashed);
        note(
            Outcome.RentPaid,
            market.credits(lease.bid.wallet) > closing.earned * uint256(lease.bid.price)
        );
        note(Outcome.EndedAfterJobClosed, jobStatus(job.id) == Market.Status.Closed);
        enterClosing(position, closing);
        note(Outcome.RedoneAfterASlash, job.forfeited > 0 && job.plan > 0 && job.units > job.plan);
    }

    function closeByCommittee(LeaseEntry storage lease, Closing memory closing) private {
        (uint64 earned, uint64 judged) = anyCounts(lease);
        bool isFlawless = closing.ending == Market.Ending.Finished && oneIn(2);
        if (isFlawless) earned = judged;
        (closing.earned, closing.judged) = (earned, judged);
        bool isLower = earned < lease.redeemed;
        if (closing.ending == Market.Ending.Slashed) {
            closing.paid = slash(lease, earned, judged);
            note(isLower ? Outcome.SlashedBelowWhatWasRedeemed : Outcome.Slashed, true);
        } else {
            closing.paid = isFlawless ? 511 : oneIn(4) ? 0 : uint16(pick(0, type(uint16).max));
            finish(lease, earned, judged, closing.paid);
            if (isLower && earned == judged) closing.earned = lease.redeemed;
            note(isLower ? Outcome.FinishedBelowWhatWasRedeemed : Outcome.Finished, true);
        }
        (, address[] memory members,) = market.committee();
        note(Outcome.EndedUnderAFormerCommittee, members[0] != jobs[lease.job].terms.committee[0]);
    }

    function finish(LeaseEntry storage lease, uint64 earned, uint64 judged, uint16 proved) private {
        bytes32 digest = TypedData.provedVoucher(domain, lease.id, earned, judged, proved);
        Tally[] memory tallies = signed(lease, earned, judged, digest);
        vm.prank(CLOSER);
        if (proved == 0) market.redeem(jobs[lease.job].terms, lease.bid, tallies, true);
        else market.finish(jobs[lease.job].terms, lease.bid, tallies, proved);
    }

    /// @dev Returns a bit for each member that signed.
    function slash(LeaseEntry storage lease, uint64 earned, uint64 judged)
        private
        returns (uint16 signers)
    {
        Fraud memory fraud = fraudBy(lease.bid.miner, lease.id);
        bytes32 digest = TypedData.verdict(domain, lease.id, fraud, earned, judged);
        Tally[] memory tallies = signed(lease, earned, judged, digest);
        vm.prank(CLOSER);
        market.slash(jobs[lease.job].terms, lease.bid, tallies, fraud);
        for (uint256 i = 0; i < tallies.length; ++i) {
            signers += uint16(2) ** tallies[i].member;
        }
    }

    // Choices.

    function signed(LeaseEntry storage lease, uint64 earned, uint64 judged, bytes32 digest)
        private
        returns (Tally[] memory)
    {
        Terms storage terms = jobs[lease.job].terms;
        uint8 first = uint8(pick(0, uint64(terms.committee.length) - terms.threshold));
        return agreeing(terms.committee, first, terms.threshold, earned, judged, digest);
    }

    function anyCounts(LeaseEntry storage lease) private returns (uint64 earned, uint64 judged) {
        judged = oneIn(2) ? lease.bid.units : pick(0, lease.bid.units);
        earned = oneIn(3) ? judged : pick(0, judged);
    }

    /// @dev Returns about as many units as the whole escrow pays for.
    function mostUnits(JobEntry storage job, Bid memory offer) private view returns (uint64) {
        uint256 unitCost =
            offer.price + job.terms.fee * job.terms.committee.length + job.handOff.fee;
        if (unitCost == 0) return type(uint64).max;
        return uint64(Math.min(uint256(escrowOf(job.id)) * 9 / 10 / unitCost, type(uint64).max));
    }

    function anyJob() private returns (JobEntry storage) {
        return jobs[pick(0, 999) % jobs.length];
    }

    function anyMiner() private returns (address) {
        return miners[pick(0, 1)];
    }

    function inCharge(JobEntry storage job) private returns (address) {
        return job.isCoordinated && !oneIn(4) ? job.handOff.coordinator : job.handOff.sponsor;
    }

    function newAccount() private returns (address) {
        return address(++accounts);
    }

    function pick(uint64 low, uint64 high) private returns (uint64) {
        seed = draw(seed, 0);
        return between(seed, low, high);
    }

    function oneIn(uint64 times) private returns (bool) {
        return pick(1, times) == 1;
    }

    function note(Outcome outcome, bool happened) private {
        if (happened) ++seen[outcome];
    }

    function isHiring(JobEntry storage job) private view returns (bool) {
        return block.timestamp <= job.terms.deadline && jobStatus(job.id) == Market.Status.Open;
    }
}
