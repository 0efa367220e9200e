// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {Market} from "../../src/Market.sol";
import {Bid, HandOff, Terms} from "../../src/Messages.sol";
import {Parties} from "../support/Parties.sol";

/// @notice What happened to the money, as seen from outside the market, and what must hold of it.
/// Each job has its own payer and each lease its own wallet, so every token can be traced.
abstract contract Books is Parties {
    /// @param handOff Its sponsor is the payer, also of a job that has no coordinator.
    /// @param reserved What hiring took from the escrow for the leases that are open.
    /// @param drawn What its leases have paid to anyone.
    /// @param forfeited The bonds of its slashed leases.
    /// @param units The units that its leases have paid for.
    /// @param dearest The most that one of those cost, with its fees.
    /// @param falseWork The fees for units that were judged false, and for closing cheats' leases.
    struct JobEntry {
        bytes32 id;
        Terms terms;
        HandOff handOff;
        uint64 plan;
        bool isCoordinated;
        uint256 reserved;
        uint256 drawn;
        uint256 forfeited;
        uint256 burned;
        uint256 units;
        uint256 dearest;
        uint256 falseWork;
    }

    /// @param job A position in `jobs`.
    /// @param redeemed The highest count that a threshold has vouched for.
    struct LeaseEntry {
        bytes32 id;
        uint256 job;
        Bid bid;
        bool isCoordinated;
        uint64 redeemed;
        uint256 reserve;
    }

    /// @param staked What was staked, less what was withdrawn or slashed.
    struct MinerEntry {
        address owner;
        uint256 staked;
        uint256 bonded;
    }

    /// @notice What the committee has signed to close a lease. Bit i of `paid` is member i.
    struct Closing {
        Market.Ending ending;
        uint64 earned;
        uint64 judged;
        uint16 paid;
    }

    address[] internal miners;
    mapping(address miner => MinerEntry) internal stakes;
    JobEntry[] internal jobs;
    /// @dev Those that are open.
    LeaseEntry[] internal leases;
    /// @dev Everyone who has been given a credit, but for the jobs' payers.
    address[] internal payees;
    /// @dev What leases have paid each account, and it has not claimed.
    mapping(address account => uint256) internal unclaimed;
    uint256 private _allUnclaimed;

    function assertTheBooksHold() public view {
        uint256 owed = _allUnclaimed;
        for (uint256 i = 0; i < miners.length; ++i) {
            MinerEntry storage miner = stakes[miners[i]];
            (uint128 free, uint128 bonded) = market.stakes(miners[i]);
            check(bonded == miner.bonded, "the bonded stake is that of the open leases");
            check(free + bonded == miner.staked, "only its owner or a slash moves a stake");
            owed += miner.staked;
        }
        for (uint256 i = 0; i < jobs.length; ++i) {
            owed += checkJob(jobs[i]);
        }
        check(token.balanceOf(address(market)) == owed, "the balance is what is owed");
    }

    function assertEmpty() external view {
        check(token.balanceOf(address(market)) == 0, "nothing is left behind");
    }

    /// @dev Enters a lease that has just closed, by what each account has gained.
    function enterClosing(uint256 position, Closing memory end) internal {
        LeaseEntry storage lease = leases[position];
        JobEntry storage job = jobs[lease.job];
        uint256 pay = gain(lease.bid.wallet);
        uint256 closingFee = gain(CLOSER);
        uint256 drawn = pay + closingFee + enterFees(lease, end);
        check(drawn <= lease.reserve, "no lease pays past its reserve");
        check(leaseStatus(lease.id) == Market.Status.Closed, "a lease closes for good");
        bool isFree = job.terms.maxPrice == 0 && job.terms.fee == 0;
        check(closingFee == (isFree ? 0 : CLOSING_FEE), "whoever closes is paid for it");

        uint256 vouchedFor = uint256(end.earned) * lease.bid.price;
        check(pay >= vouchedFor, "a miner is paid for every sound unit");
        if (lease.isCoordinated) check(pay == vouchedFor, "a coordinator buys only vouched work");
        if (end.ending == Market.Ending.Slashed) {
            check(pay == vouchedFor, "a cheat is paid for no unit past the verdict");
            job.falseWork += closingFee;
            job.forfeited += lease.bid.bond;
            stakes[lease.bid.miner].staked -= lease.bid.bond;
        }

        stakes[lease.bid.miner].bonded -= lease.bid.bond;
        job.reserved -= lease.reserve;
        job.drawn += drawn;
        job.units += end.earned;
        if (pay > 0) payees.push(lease.bid.wallet);
        if (position < leases.length - 1) leases[position] = leases[leases.length - 1];
        leases.pop();
    }

    function claim(address account) internal returns (uint256 amount) {
        amount = market.credits(account);
        uint256 before = token.balanceOf(account);
        market.claim(account);
        check(token.balanceOf(account) == before + amount, "a claim pays the account its credit");
        _allUnclaimed -= unclaimed[account];
        unclaimed[account] = 0;
    }

    /// @dev This is cheaper than a cheat code, which matters over a million steps.
    function check(bool holds, string memory promised) internal pure {
        require(holds, promised);
    }

    /// @dev Returns what the market holds for the job and its payer.
    function checkJob(JobEntry storage job) private view returns (uint256) {
        uint256 credit = market.credits(job.handOff.sponsor);
        uint256 refunded = credit + token.balanceOf(job.handOff.sponsor);
        uint256 held = escrowOf(job.id) + job.reserved;
        check(market.reserved(job.id) == job.reserved, "a job's reserves add up");
        check(
            job.terms.budget + job.forfeited == held + job.drawn + job.burned + refunded,
            "what a job does not hold, pay or burn goes to its payer"
        );
        check(job.burned <= job.forfeited, "only bonds are burned");
        check(refunded <= job.terms.budget, "a payer gets back no more than it put in");

        uint256 redone = job.plan == 0 ? 0 : Math.saturatingSub(job.units, job.plan);
        check(
            job.drawn + refunded <= job.terms.budget + redone * job.dearest + job.falseWork,
            "a payer has no more of the bonds than redone and false work cost it"
        );
        return held + credit;
    }

    /// @dev Returns what the lease's verifiers have gained, with any fee for coordinating.
    function enterFees(LeaseEntry storage lease, Closing memory end) private returns (uint256 sum) {
        JobEntry storage job = jobs[lease.job];
        uint256 unitCost = lease.bid.price;
        for (uint256 i = 0; i < job.terms.committee.length; ++i) {
            address member = job.terms.committee[i];
            uint256 fee = (end.paid >> i) % 2 == 1 ? job.terms.fee : 0;
            uint256 cut =
                lease.isCoordinated && member == job.handOff.coordinator ? job.handOff.fee : 0;
            uint256 gained = gain(member);
            check(gained == end.judged * fee + end.earned * cut, "a verifier earns what it proved");
            sum += gained;
            unitCost += fee + cut;
            job.falseWork += Math.saturatingSub(end.judged, end.earned) * fee;
        }
        if (end.earned > 0) job.dearest = Math.max(job.dearest, unitCost);
    }

    function gain(address account) private returns (uint256 gained) {
        gained = market.credits(account) - unclaimed[account];
        unclaimed[account] += gained;
        _allUnclaimed += gained;
    }
}
