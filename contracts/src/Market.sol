// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {Bid, Fraud, Messages, Tally, Terms} from "./Messages.sol";

/// @title Escrow, stakes and settlement for Tensorbid jobs
/// @notice No owner, no upgrade, no pause. A job's terms and a lease's bid are not stored: callers
/// pass them, and their digests are the ids. Both are in the events.
/// @dev Assumes that the token moves exactly the amount asked, does not rebase, does not call back,
/// allows transfers to `BURN` and has a supply below 2^128, and that the chain keeps its id.
contract Market is EIP712 {
    using SafeERC20 for IERC20;

    enum Status {
        Unknown,
        Open,
        Closed
    }

    enum Ending {
        Finished,
        Slashed,
        Expired
    }

    /// @param escrow The part of the job's money that no lease has reserved.
    struct Job {
        Status status;
        uint128 escrow;
    }

    /// @param earned Units paid to the miner so far.
    /// @param judged Units paid to the committee so far.
    struct Lease {
        Status status;
        uint64 earned;
        uint64 judged;
    }

    struct Stake {
        uint128 free;
        uint128 bonded;
    }

    uint256 public constant MAX_COMMITTEE = 9;
    address public constant BURN = 0x000000000000000000000000000000000000dEaD;

    IERC20 public immutable TOKEN;
    /// @notice Seconds after a job's deadline in which vouchers are still sure to be honoured.
    uint64 public immutable CLAIM_WINDOW;

    mapping(bytes32 job => Job) public jobs;
    mapping(bytes32 lease => Lease) public leases;
    mapping(address miner => Stake) public stakes;
    /// @notice `claim` would pay an account this much.
    mapping(address account => uint256) public credits;

    event Staked(address indexed miner, uint256 amount);
    event Unstaked(address indexed miner, uint256 amount);
    event JobOpened(bytes32 indexed job, Terms terms);
    event JobClosed(bytes32 indexed job);
    event LeaseOpened(bytes32 indexed job, bytes32 indexed lease, Bid bid);
    event BidSkipped(bytes32 indexed job, bytes32 indexed lease);
    /// @param pay Credited to the lease's wallet.
    /// @param fee Credited to each member of the committee.
    event Paid(bytes32 indexed job, bytes32 indexed lease, uint256 pay, uint256 fee);
    event Slashed(bytes32 indexed job, bytes32 indexed lease, uint256 compensation, uint256 burned);
    /// @param sound How many of the lease's first units the committee stands behind.
    event LeaseClosed(bytes32 indexed job, bytes32 indexed lease, Ending ending, uint64 sound);
    event Refunded(bytes32 indexed job, address indexed poster, uint256 amount);
    event Claimed(address indexed account, uint256 amount);

    error NotAToken(address token);
    error NotThePoster(address caller, address poster);
    error InsufficientStake(address miner, uint256 free, uint256 needed);
    error BadCommittee(uint256 size, uint256 threshold);
    error DeadlinePassed(uint256 deadline);
    error ClaimWindowOpen(uint256 until);
    error JobExists(bytes32 job);
    error JobNotOpen(bytes32 job);
    error LeaseNotOpen(bytes32 lease);
    error WrongJob(bytes32 job, bytes32 named);
    error LengthMismatch(uint256 bids, uint256 signatures);
    error TooFewTallies(uint256 shown, uint256 threshold);
    error BadMember(uint256 member);
    error BadSignature(address signer);
    error BadCount(uint256 earned, uint256 judged, uint256 units);
    error CountsDiffer(bytes32 lease);
    error ReplayAgrees(bytes32 lease);

    constructor(IERC20 token, uint64 claimWindow) EIP712("Tensorbid", "1") {
        if (address(token).code.length == 0) revert NotAToken(address(token));
        TOKEN = token;
        CLAIM_WINDOW = claimWindow;
    }

    /// @notice Adds to the caller's stake, from which bonds are locked.
    function stake(uint128 amount) external {
        stakes[msg.sender].free += amount;
        emit Staked(msg.sender, amount);
        TOKEN.safeTransferFrom(msg.sender, address(this), amount);
    }

    /// @notice Withdraws stake that no lease has bonded.
    function unstake(uint128 amount) external {
        uint128 free = stakes[msg.sender].free;
        if (amount > free) revert InsufficientStake(msg.sender, free, amount);

        stakes[msg.sender].free = free - amount;
        emit Unstaked(msg.sender, amount);
        TOKEN.safeTransfer(msg.sender, amount);
    }

    /// @notice Escrows a job's budget.
    function open(Terms calldata terms) external {
        bytes32 job = jobId(terms);
        if (msg.sender != terms.poster) revert NotThePoster(msg.sender, terms.poster);
        if (jobs[job].status != Status.Unknown) revert JobExists(job);
        if (block.timestamp > terms.deadline) revert DeadlinePassed(terms.deadline);
        _validateCommittee(terms.committee, terms.threshold);

        jobs[job] = Job({status: Status.Open, escrow: terms.budget});
        emit JobOpened(job, terms);
        TOKEN.safeTransferFrom(msg.sender, address(this), terms.budget);
    }

    /// @notice Turns bids into leases: reserves pay and fees, and locks each bond. A bid that
    /// cannot be honoured is skipped, so that one miner cannot sink the batch.
    function hire(Terms calldata terms, Bid[] calldata bids, bytes[] calldata signatures) external {
        bytes32 job = jobId(terms);
        if (msg.sender != terms.poster) revert NotThePoster(msg.sender, terms.poster);
        if (jobs[job].status != Status.Open) revert JobNotOpen(job);
        if (block.timestamp > terms.deadline) revert DeadlinePassed(terms.deadline);
        if (bids.length != signatures.length) {
            revert LengthMismatch(bids.length, signatures.length);
        }

        for (uint256 i = 0; i < bids.length; ++i) {
            _hire(job, terms, bids[i], signatures[i]);
        }
    }

    /// @notice Credits a lease with the threshold-th highest of the vouchers shown. Anyone may call.
    /// @param tallies The vouchers, in committee order.
    /// @param isFinal The vouchers are final. They must then agree, and they close the lease.
    function redeem(Terms calldata terms, Bid calldata bid, Tally[] calldata tallies, bool isFinal)
        external
    {
        bytes32 lease = _openLease(terms, bid);
        (uint64 earned, uint64 judged) = _count(terms, bid, tallies);
        for (uint256 i = 0; i < tallies.length; ++i) {
            Tally calldata tally = tallies[i];
            bytes32 voucher = Messages.hashVoucher(lease, tally, isFinal);
            _requireSigned(terms.committee[tally.member], voucher, tally.signature);
            if (isFinal) _requireCounts(lease, tally, earned, judged);
        }

        _pay(lease, terms, bid, earned, judged);
        if (isFinal) _closeLease(lease, terms, bid, Ending.Finished, earned);
    }

    /// @notice Takes the bond of a miner whose signed result differs from a threshold of replays.
    /// The work before the fraud is paid, the bond pays for redoing the rest, and what is left of
    /// it is burned. Anyone may call.
    /// @param tallies Verdicts on the same replayed digests and the same counts, in committee order.
    function slash(
        Terms calldata terms,
        Bid calldata bid,
        Tally[] calldata tallies,
        Fraud calldata fraud
    ) external {
        bytes32 lease = _openLease(terms, bid);
        if (fraud.output == fraud.replayedOutput && fraud.state == fraud.replayedState) {
            revert ReplayAgrees(lease);
        }
        _requireSigned(bid.miner, Messages.hashResult(lease, fraud), fraud.signature);
        (uint64 earned, uint64 judged) = _count(terms, bid, tallies);
        for (uint256 i = 0; i < tallies.length; ++i) {
            Tally calldata tally = tallies[i];
            bytes32 verdict = Messages.hashVerdict(lease, tally, fraud);
            _requireSigned(terms.committee[tally.member], verdict, tally.signature);
            _requireCounts(lease, tally, earned, judged);
        }

        _pay(lease, terms, bid, earned, judged);
        _closeLease(lease, terms, bid, Ending.Slashed, earned);
        _forfeit(lease, terms, bid, judged - earned);
    }

    /// @notice Once the claim window has passed, frees a lease's bond and its unspent reserve.
    /// Anyone may call.
    function expire(Terms calldata terms, Bid calldata bid) external {
        bytes32 lease = _openLease(terms, bid);
        uint256 until = uint256(terms.deadline) + CLAIM_WINDOW;
        if (block.timestamp <= until) revert ClaimWindowOpen(until);

        _closeLease(lease, terms, bid, Ending.Expired, leases[lease].earned);
    }

    /// @notice Ends hiring and credits the poster with what is not reserved. Open leases go on, and
    /// what they leave is credited as they close. The poster may call; after the deadline, anyone.
    function close(Terms calldata terms) external {
        bytes32 job = jobId(terms);
        if (jobs[job].status != Status.Open) revert JobNotOpen(job);
        if (msg.sender != terms.poster && block.timestamp <= terms.deadline) {
            revert NotThePoster(msg.sender, terms.poster);
        }

        uint256 escrow = jobs[job].escrow;
        jobs[job] = Job({status: Status.Closed, escrow: 0});
        emit JobClosed(job);
        _giveBack(job, terms.poster, escrow);
    }

    /// @notice Pays an account its credit. Anyone may call; only that account is paid.
    function claim(address account) external {
        uint256 amount = credits[account];
        if (amount == 0) return;

        credits[account] = 0;
        emit Claimed(account, amount);
        TOKEN.safeTransfer(account, amount);
    }

    function jobId(Terms calldata terms) public view returns (bytes32) {
        return _hashTypedDataV4(Messages.hashTerms(terms));
    }

    function leaseId(Bid calldata bid) public view returns (bytes32) {
        return _hashTypedDataV4(Messages.hashBid(bid));
    }

    function _hire(bytes32 job, Terms calldata terms, Bid calldata bid, bytes calldata signature)
        private
    {
        bytes32 lease = leaseId(bid);
        uint256 reserve = bid.units * (bid.price + _fees(terms));
        Stake storage held = stakes[bid.miner];
        bool acceptable = bid.job == job && bid.price <= terms.maxPrice && bid.wallet != address(0)
            && bid.wallet != address(this) && _isSigned(bid.miner, lease, signature);
        bool fresh = leases[lease].status == Status.Unknown && block.timestamp <= bid.expiry;
        if (!acceptable || !fresh || bid.bond > held.free || reserve > jobs[job].escrow) {
            emit BidSkipped(job, lease);
            return;
        }

        // forge-lint: disable-next-line(unsafe-typecast)
        jobs[job].escrow -= uint128(reserve);
        held.free -= bid.bond;
        held.bonded += bid.bond;
        leases[lease].status = Status.Open;
        emit LeaseOpened(job, lease, bid);
    }

    /// @dev Counts are cumulative, so only what is new is paid and an old voucher does nothing.
    function _pay(
        bytes32 lease,
        Terms calldata terms,
        Bid calldata bid,
        uint64 earned,
        uint64 judged
    ) private {
        Lease storage paid = leases[lease];
        uint256 pay = Math.saturatingSub(earned, paid.earned) * bid.price;
        uint256 fee = Math.saturatingSub(judged, paid.judged) * terms.fee;
        if (earned > paid.earned) paid.earned = earned;
        if (judged > paid.judged) paid.judged = judged;

        credits[bid.wallet] += pay;
        for (uint256 i = 0; i < terms.committee.length; ++i) {
            credits[terms.committee[i]] += fee;
        }
        emit Paid(bid.job, lease, pay, fee);
    }

    function _closeLease(
        bytes32 lease,
        Terms calldata terms,
        Bid calldata bid,
        Ending ending,
        uint64 sound
    ) private {
        Lease storage paid = leases[lease];
        paid.status = Status.Closed;
        stakes[bid.miner].bonded -= bid.bond;
        if (ending != Ending.Slashed) stakes[bid.miner].free += bid.bond;
        emit LeaseClosed(bid.job, lease, ending, sound);

        uint256 unspent = uint256(bid.units - paid.earned) * bid.price;
        unspent += (bid.units - paid.judged) * _fees(terms);
        _giveBack(bid.job, terms.poster, unspent);
    }

    /// @dev Every shard redoes the `spoiled` units. They are valued at the most that they can cost.
    function _forfeit(bytes32 lease, Terms calldata terms, Bid calldata bid, uint256 spoiled)
        private
    {
        uint256 damage = spoiled * terms.shards * (terms.maxPrice + _fees(terms));
        uint256 compensation = Math.min(damage, bid.bond);
        uint256 burned = bid.bond - compensation;
        emit Slashed(bid.job, lease, compensation, burned);
        _giveBack(bid.job, terms.poster, compensation);
        if (burned > 0) TOKEN.safeTransfer(BURN, burned);
    }

    /// @dev Money returns to the escrow while the job can still hire, and to the poster afterwards.
    function _giveBack(bytes32 job, address poster, uint256 amount) private {
        if (jobs[job].status == Status.Open) {
            // The amount is a part of a reserve or of a bond, and both of those fit.
            // forge-lint: disable-next-line(unsafe-typecast)
            jobs[job].escrow += uint128(amount);
        } else {
            credits[poster] += amount;
            emit Refunded(job, poster, amount);
        }
    }

    function _openLease(Terms calldata terms, Bid calldata bid) private view returns (bytes32) {
        bytes32 job = jobId(terms);
        bytes32 lease = leaseId(bid);
        if (bid.job != job) revert WrongJob(job, bid.job);
        if (leases[lease].status != Status.Open) revert LeaseNotOpen(lease);
        return lease;
    }

    /// @dev Returns the highest counts that a threshold of distinct members reach. The caller
    /// checks the signatures.
    function _count(Terms calldata terms, Bid calldata bid, Tally[] calldata tallies)
        private
        pure
        returns (uint64 earned, uint64 judged)
    {
        if (tallies.length < terms.threshold) {
            revert TooFewTallies(tallies.length, terms.threshold);
        }
        for (uint256 i = 0; i < tallies.length; ++i) {
            Tally calldata tally = tallies[i];
            bool ascending = i == 0 || tally.member > tallies[i - 1].member;
            if (!ascending || tally.member >= terms.committee.length) {
                revert BadMember(tally.member);
            }
            if (tally.earned > tally.judged || tally.judged > bid.units) {
                revert BadCount(tally.earned, tally.judged, bid.units);
            }
            (uint256 backEarned, uint256 backJudged) = (0, 0);
            for (uint256 j = 0; j < tallies.length; ++j) {
                if (tallies[j].earned >= tally.earned) ++backEarned;
                if (tallies[j].judged >= tally.judged) ++backJudged;
            }
            if (backEarned >= terms.threshold && tally.earned > earned) earned = tally.earned;
            if (backJudged >= terms.threshold && tally.judged > judged) judged = tally.judged;
        }
    }

    function _validateCommittee(address[] calldata committee, uint256 threshold) private view {
        uint256 size = committee.length;
        if (size > MAX_COMMITTEE || threshold > size || 2 * threshold <= size) {
            revert BadCommittee(size, threshold);
        }
        address previous = address(0);
        for (uint256 i = 0; i < size; ++i) {
            if (committee[i] <= previous || committee[i] == address(this)) revert BadMember(i);
            previous = committee[i];
        }
    }

    /// @dev Returns what the whole committee earns for one unit.
    function _fees(Terms calldata terms) private pure returns (uint256) {
        return terms.fee * terms.committee.length;
    }

    /// @dev Closing cannot be undone, so one member's low count must not be able to decide it.
    function _requireCounts(bytes32 lease, Tally calldata tally, uint64 earned, uint64 judged)
        private
        pure
    {
        if (tally.earned != earned || tally.judged != judged) revert CountsDiffer(lease);
    }

    function _requireSigned(address signer, bytes32 message, bytes calldata signature)
        private
        view
    {
        if (!_isSigned(signer, _hashTypedDataV4(message), signature)) {
            revert BadSignature(signer);
        }
    }

    function _isSigned(address signer, bytes32 digest, bytes calldata signature)
        private
        pure
        returns (bool)
    {
        // The third value only details a failure.
        // slither-disable-next-line unused-return
        (address recovered, ECDSA.RecoverError failure,) =
            ECDSA.tryRecoverCalldata(digest, signature);
        return failure == ECDSA.RecoverError.NoError && recovered == signer;
    }
}
