// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {ReentrancyGuardTransient} from "@openzeppelin/contracts/utils/ReentrancyGuardTransient.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";

import {Bid, Fraud, HandOff, Messages, Tally, Terms} from "./Messages.sol";
import {Verifiers} from "./Verifiers.sol";

/// @title Escrow, stakes and settlement for Tensorbid jobs
/// @notice No owner, no upgrade, no pause. A job's terms and a lease's bid are not stored: callers
/// pass them, and their digests are the ids. Both are in the events.
/// @dev Assumes that the token does not rebase and has a supply below 2^128, and that the chain
/// keeps its id. Tokens leave only for the account that they belong to, or to be burned.
contract Market is Verifiers, ReentrancyGuardTransient {
    using SafeCast for uint256;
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

    /// @param planned Units of the `plan` that are not paid yet. Later ones are redone work.
    /// @param escrow The part of the job's money that no lease has reserved.
    /// @param reserved What the open leases have reserved.
    /// @param spare The budget, less the plan at the maximum price and the most rent and closing fee
    /// of every lease so far. While some is left, only redone or false work can use up `advanced`.
    /// @param advanced What slashed bonds have added to the escrow, so that work can be redone.
    /// @param damage What redone and false work has cost. The poster keeps this much of `advanced`.
    struct Job {
        Status status;
        bool isCoordinated;
        uint56 plan;
        uint56 planned;
        uint128 escrow;
        uint128 reserved;
        uint128 spare;
        uint256 advanced;
        uint256 damage;
    }

    /// @param isCoordinated The job's coordinator hired it, and earns a fee on it. It pays no rent,
    /// by which a coordinator could take the budget for no work.
    /// @param vouched The highest count of units that has been redeemed.
    struct Lease {
        Status status;
        bool isCoordinated;
        uint40 opened;
        uint64 vouched;
        uint128 reserve;
    }

    struct Stake {
        uint128 free;
        uint128 bonded;
    }

    /// @dev How a lease ends. Bit i of `members` says that the committee's member i is paid.
    struct Outcome {
        Ending ending;
        uint64 earned;
        uint64 judged;
        uint256 members;
    }

    uint256 public constant VERSION = 2;
    address public constant BURN = 0x000000000000000000000000000000000000dEaD;
    /// @notice A lease's rent is its bond once in this time, and a closing fee for each hour.
    uint256 public constant BOND_RENT_PERIOD = 1000 days;
    uint256 private constant RENT_PERIOD_HOURS = BOND_RENT_PERIOD / 1 hours;

    IERC20 public immutable TOKEN;
    /// @notice Seconds after a job's deadline in which vouchers are still sure to be honoured.
    uint64 public immutable CLAIM_WINDOW;
    /// @notice Each lease of a job that is not free pays this to whoever closes it.
    uint128 public immutable CLOSING_FEE;

    mapping(bytes32 job => Job) private _jobs;
    mapping(bytes32 lease => Lease) private _leases;
    mapping(address miner => address) private _owners;
    mapping(bytes32 job => HandOff) public handOffs;
    mapping(address miner => Stake) public stakes;
    /// @notice `claim` would pay an account this much.
    mapping(address account => uint256) public credits;

    event Staked(address indexed miner, uint256 amount);
    event Unstaked(address indexed miner, uint256 amount);
    event OwnerChanged(address indexed miner, address indexed owner);
    event JobOpened(bytes32 indexed job, Terms terms);
    event HandedOff(bytes32 indexed job, address indexed sponsor, address coordinator, uint128 fee);
    event Dismissed(bytes32 indexed job);
    event JobClosed(bytes32 indexed job);
    event LeaseOpened(bytes32 indexed job, bytes32 indexed lease, Bid bid);
    event BidSkipped(bytes32 indexed job, bytes32 indexed lease);
    event Vouched(bytes32 indexed job, bytes32 indexed lease, uint64 earned);
    /// @param pay Credited to the lease's wallet.
    /// @param fee The sum of the lease's `FeePaid` events.
    event Paid(bytes32 indexed job, bytes32 indexed lease, uint256 pay, uint256 fee);
    /// @param account A verifier, the coordinator, or whoever closed the lease.
    event FeePaid(bytes32 indexed job, bytes32 indexed lease, address account, uint256 amount);
    /// @param compensation Advanced to the job. What it does not need is burned when it is over.
    event Slashed(bytes32 indexed job, bytes32 indexed lease, uint256 compensation, uint256 burned);
    /// @param sound How many of the lease's first units the committee stands behind.
    event LeaseClosed(bytes32 indexed job, bytes32 indexed lease, Ending ending, uint64 sound);
    event AdvanceBurned(bytes32 indexed job, uint256 amount);
    event Refunded(bytes32 indexed job, address indexed poster, uint256 amount);
    event Claimed(address indexed account, uint256 amount);

    error NotAToken(address token);
    error ShortDeposit(uint256 asked, uint256 delivered);
    error BadAccount(address account);
    error NotTheOwner(address caller, address owner);
    error NotThePoster(address caller, address poster);
    error InsufficientStake(address miner, uint256 free, uint256 needed);
    error NotTheCommittee(bytes32 job);
    error DeadlinePassed(uint256 deadline);
    error ClaimWindowOpen(uint256 until);
    error JobExists(bytes32 job);
    error JobNotOpen(bytes32 job);
    error LeaseNotOpen(bytes32 lease);
    error WrongJob(bytes32 job, bytes32 named);
    error BadCount(uint256 earned, uint256 judged, uint256 units);
    error CountsDiffer(bytes32 lease);
    error ReplayAgrees(bytes32 lease);

    constructor(
        IERC20 token,
        uint64 claimWindow,
        uint128 closingFee,
        address[] memory members,
        uint8 threshold,
        string[] memory peers
    ) EIP712("Tensorbid", "1") Verifiers(members, threshold, peers) {
        if (address(token).code.length == 0) revert NotAToken(address(token));
        (TOKEN, CLAIM_WINDOW, CLOSING_FEE) = (token, claimWindow, closingFee);
    }

    // Stakes.

    /// @notice Adds to the caller's own stake, from which bonds are locked.
    function stake(uint128 amount) external {
        stakeFor(msg.sender, amount);
    }

    /// @notice Withdraws the caller's own stake, as far as no lease has bonded it.
    function unstake(uint128 amount) external {
        unstakeFor(msg.sender, amount);
    }

    /// @notice Adds to a miner's stake. Only its owner may call.
    function stakeFor(address miner, uint128 amount) public nonReentrant {
        _requireOwner(miner);

        stakes[miner].free += amount;
        emit Staked(miner, amount);
        _deposit(amount);
    }

    /// @notice Pays a miner's free stake to its owner, who alone may call.
    function unstakeFor(address miner, uint128 amount) public nonReentrant {
        _requireOwner(miner);
        uint128 free = stakes[miner].free;
        if (amount > free) revert InsufficientStake(miner, free, amount);

        stakes[miner].free = free - amount;
        emit Unstaked(miner, amount);
        TOKEN.safeTransfer(msg.sender, amount);
    }

    /// @notice Gives a miner's stake, now and in future, to another owner. Only its owner may call.
    function changeOwner(address miner, address owner) external {
        _requireOwner(miner);
        if (!_canBePaid(owner)) revert BadAccount(owner);

        _owners[miner] = owner;
        emit OwnerChanged(miner, owner);
    }

    // Jobs.

    /// @notice Escrows a job's budget.
    /// @param plan The units that the job takes if nothing is redone, or 0 if that is not known.
    function open(Terms calldata terms, uint64 plan) external nonReentrant {
        if (msg.sender != terms.poster) revert NotThePoster(msg.sender, terms.poster);
        _open(jobId(terms), terms, plan);
    }

    /// @notice Escrows the budget of a job that one of its verifiers will run. The sponsor calls.
    /// @param signature By `terms.poster`, over the `HandOff`.
    function openHandedOff(
        Terms calldata terms,
        uint64 plan,
        HandOff calldata handOff,
        bytes calldata signature
    ) external nonReentrant {
        bytes32 job = jobId(terms);
        if (msg.sender != handOff.sponsor) revert NotThePoster(msg.sender, handOff.sponsor);
        if (!_isMember(terms, handOff.coordinator)) revert BadAccount(handOff.coordinator);
        _requireSigned(terms.poster, Messages.hashHandOff(job, handOff), signature);

        handOffs[job] = handOff;
        _jobs[job].isCoordinated = true;
        emit HandedOff(job, handOff.sponsor, handOff.coordinator, handOff.fee);
        _open(job, terms, plan);
    }

    /// @notice Stops the coordinator from hiring and closing. Its open leases go on.
    function dismiss(Terms calldata terms) external {
        bytes32 job = jobId(terms);
        address payer = _payer(job, terms);
        if (msg.sender != payer) revert NotThePoster(msg.sender, payer);

        _jobs[job].isCoordinated = false;
        emit Dismissed(job);
    }

    /// @notice Turns bids into leases: reserves the most that each can cost, and locks its bond. A
    /// bid that cannot be honoured is skipped, so that one miner cannot sink the batch.
    function hire(Terms calldata terms, Bid[] calldata bids, bytes[] calldata signatures) external {
        bytes32 job = jobId(terms);
        _requireInCharge(job, terms);
        if (_jobs[job].status != Status.Open) revert JobNotOpen(job);
        if (block.timestamp > terms.deadline) revert DeadlinePassed(terms.deadline);
        if (bids.length != signatures.length) {
            revert LengthMismatch(bids.length, signatures.length);
        }

        for (uint256 i = 0; i < bids.length; ++i) {
            _hire(job, terms, bids[i], signatures[i]);
        }
    }

    /// @notice Ends hiring and refunds what is not reserved. Open leases go on, and what they leave
    /// is refunded as they close. Whoever may hire may call; after the deadline, anyone.
    function close(Terms calldata terms) external nonReentrant {
        bytes32 job = jobId(terms);
        if (_jobs[job].status != Status.Open) revert JobNotOpen(job);
        if (block.timestamp <= terms.deadline) _requireInCharge(job, terms);

        _jobs[job].status = Status.Closed;
        emit JobClosed(job);
        _burn(_refund(job, terms));
    }

    // Leases. Anyone may call these, and nothing is paid until a lease closes.

    /// @notice Records the threshold-th highest of the vouchers shown. The lease then pays at least
    /// that, even if it expires, unless the committee finds fault with it.
    /// @param tallies The vouchers, in committee order.
    /// @param isFinal The vouchers are final, as for `finish`, and name no proved member.
    function redeem(Terms calldata terms, Bid calldata bid, Tally[] calldata tallies, bool isFinal)
        external
    {
        if (isFinal) return finish(terms, bid, tallies, 0);
        bytes32 lease = _openLease(terms, bid);
        _validateTallies(terms, bid, tallies);

        uint64 earned = _leases[lease].vouched;
        for (uint256 i = 0; i < tallies.length; ++i) {
            _requireTally(terms, tallies[i], Messages.hashVoucher(lease, tallies[i], false, 0));
            if (tallies[i].earned > earned && _backers(tallies, i) >= terms.threshold) {
                earned = tallies[i].earned;
            }
        }
        _leases[lease].vouched = earned;
        emit Vouched(bid.job, lease, earned);
    }

    /// @notice Closes a lease with a threshold of equal final vouchers, in committee order.
    /// @param proved Bit i says that member i has signed for this lease and proved its replays.
    function finish(Terms calldata terms, Bid calldata bid, Tally[] calldata tallies, uint16 proved)
        public
        nonReentrant
    {
        bytes32 lease = _openLease(terms, bid);
        _validateTallies(terms, bid, tallies);
        Outcome memory end = Outcome(Ending.Finished, tallies[0].earned, tallies[0].judged, proved);
        for (uint256 i = 0; i < tallies.length; ++i) {
            _requireTally(terms, tallies[i], Messages.hashVoucher(lease, tallies[i], true, proved));
            _requireCounts(lease, tallies[i], end);
        }

        // Members that found no fault may have lost their books, and their word from before stands.
        uint64 vouched = _leases[lease].vouched;
        if (end.earned == end.judged && end.earned < vouched) end.earned = vouched;
        _closeLease(lease, terms, bid, end);
    }

    /// @notice Takes the bond of a miner whose signed result differs from a threshold of replays.
    /// Only the work before the fraud is paid, whatever has been redeemed.
    /// @param tallies Verdicts on the same replayed digests and the same counts, in committee order.
    function slash(
        Terms calldata terms,
        Bid calldata bid,
        Tally[] calldata tallies,
        Fraud calldata fraud
    ) external nonReentrant {
        bytes32 lease = _openLease(terms, bid);
        if (fraud.output == fraud.replayedOutput && fraud.state == fraud.replayedState) {
            revert ReplayAgrees(lease);
        }
        _requireSigned(bid.miner, Messages.hashResult(lease, fraud), fraud.signature);
        _validateTallies(terms, bid, tallies);
        Outcome memory end = Outcome(Ending.Slashed, tallies[0].earned, tallies[0].judged, 0);
        for (uint256 i = 0; i < tallies.length; ++i) {
            _requireTally(terms, tallies[i], Messages.hashVerdict(lease, tallies[i], fraud));
            _requireCounts(lease, tallies[i], end);
            end.members += 2 ** tallies[i].member;
        }

        _closeLease(lease, terms, bid, end);
    }

    /// @notice Once the claim window has passed, closes a lease at what has been redeemed.
    function expire(Terms calldata terms, Bid calldata bid) external nonReentrant {
        bytes32 lease = _openLease(terms, bid);
        uint256 until = uint256(terms.deadline) + CLAIM_WINDOW;
        if (block.timestamp <= until) revert ClaimWindowOpen(until);

        _closeLease(lease, terms, bid, Outcome(Ending.Expired, _leases[lease].vouched, 0, 0));
    }

    /// @notice Pays an account its credit. Anyone may call; only that account is paid.
    function claim(address account) external nonReentrant {
        uint256 amount = credits[account];
        if (amount == 0) return;

        credits[account] = 0;
        emit Claimed(account, amount);
        TOKEN.safeTransfer(account, amount);
    }

    // Views.

    function jobs(bytes32 job) external view returns (Status status, uint128 escrow) {
        return (_jobs[job].status, _jobs[job].escrow);
    }

    /// @notice Returns what a job's open leases have reserved.
    function reserved(bytes32 job) external view returns (uint128) {
        return _jobs[job].reserved;
    }

    /// @return plan As the poster stated it. One that is too short makes first work look redone.
    /// @return spare A bid can reserve `idle` only if its most rent and closing fee are below this.
    /// @return idle What was advanced to the job, and no damage has needed so far.
    function plans(bytes32 job) external view returns (uint64 plan, uint128 spare, uint256 idle) {
        return (_jobs[job].plan, _jobs[job].spare, _idle(_jobs[job]));
    }

    /// @notice Returns whether a job was handed off, and its coordinator has not been dismissed.
    function isCoordinated(bytes32 job) external view returns (bool) {
        return _jobs[job].isCoordinated;
    }

    function leases(bytes32 lease)
        external
        view
        returns (Status status, uint64 vouched, uint128 reserve)
    {
        return (_leases[lease].status, _leases[lease].vouched, _leases[lease].reserve);
    }

    /// @notice Returns who may add to a miner's stake and withdraw it. At first it is the miner.
    function ownerOf(address miner) public view returns (address) {
        return _owners[miner] == address(0) ? miner : _owners[miner];
    }

    function jobId(Terms calldata terms) public view returns (bytes32) {
        return _hashTypedDataV4(Messages.hashTerms(terms));
    }

    function leaseId(Bid calldata bid) public view returns (bytes32) {
        return _hashTypedDataV4(Messages.hashBid(bid));
    }

    // How money moves.

    function _open(bytes32 id, Terms calldata terms, uint64 plan) private {
        Job storage job = _jobs[id];
        if (job.status != Status.Unknown) revert JobExists(id);
        if (block.timestamp > terms.deadline) revert DeadlinePassed(terms.deadline);
        if (!_isCommittee(terms.committee, terms.threshold)) revert NotTheCommittee(id);

        (job.status, job.escrow) = (Status.Open, terms.budget);
        job.plan = job.planned = uint256(plan).toUint56();
        uint256 planCost = plan * (terms.maxPrice + _unitFees(id, terms, true));
        job.spare = Math.saturatingSub(terms.budget, planCost).toUint128();
        emit JobOpened(id, terms);
        _deposit(terms.budget);
    }

    function _hire(bytes32 id, Terms calldata terms, Bid calldata bid, bytes calldata signature)
        private
    {
        bytes32 lease = leaseId(bid);
        bool isValid = bid.job == id && bid.price <= terms.maxPrice && _canBePaid(bid.wallet)
            && _isSigned(bid.miner, lease, signature) && block.timestamp <= bid.expiry
            && _leases[lease].status == Status.Unknown && bid.bond <= stakes[bid.miner].free;
        if (isValid && _tryToOpen(lease, terms, bid)) emit LeaseOpened(id, lease, bid);
        else emit BidSkipped(id, lease);
    }

    /// @dev Opens a lease if the job can afford it. An advance counts only where it cannot end up
    /// paying for planned work, rent or closing fees, which would be the poster's gain. And a
    /// coordinator cannot spend what the plan needs on the closing fees of empty leases.
    function _tryToOpen(bytes32 lease, Terms calldata terms, Bid calldata bid)
        private
        returns (bool)
    {
        Job storage job = _jobs[bid.job];
        bool coordinated = msg.sender != _payer(bid.job, terms);
        uint256 rent = coordinated ? 0 : _rent(terms, bid, terms.deadline - block.timestamp);
        uint256 reserve = Math.max(uint256(bid.units) * bid.price, rent) + _closingFee(terms);
        reserve += bid.units * _unitFees(bid.job, terms, coordinated);
        if (coordinated && job.spare < _closingFee(terms)) return false;
        uint256 spare = Math.saturatingSub(job.spare, rent + _closingFee(terms));
        if (reserve > Math.saturatingSub(job.escrow, spare > 0 ? 0 : _idle(job))) return false;

        job.escrow -= reserve.toUint128();
        job.reserved += reserve.toUint128();
        job.spare = spare.toUint128();
        stakes[bid.miner].free -= bid.bond;
        stakes[bid.miner].bonded += bid.bond;
        _leases[lease] =
            Lease(Status.Open, coordinated, block.timestamp.toUint40(), 0, reserve.toUint128());
        return true;
    }

    /// @dev Every lease ends here: it pays out, and gives the job what is left of its reserve.
    function _closeLease(bytes32 id, Terms calldata terms, Bid calldata bid, Outcome memory end)
        private
    {
        Job storage job = _jobs[bid.job];
        uint128 reserve = _leases[id].reserve;
        uint256 cost = _payOut(id, terms, bid, end);
        (_leases[id].status, _leases[id].vouched) = (Status.Closed, end.earned);
        job.reserved -= reserve;
        job.escrow += reserve - cost.toUint128();
        stakes[bid.miner].bonded -= bid.bond;
        emit LeaseClosed(bid.job, id, end.ending, end.earned);

        _countDamage(id, terms, bid, end);
        uint256 burned = 0;
        if (end.ending == Ending.Slashed) burned = _forfeit(id, terms, bid, end);
        else stakes[bid.miner].free += bid.bond;
        _burn(burned + _refund(bid.job, terms));
    }

    /// @dev Credits everyone whom a lease pays, and returns the sum. The miner gets the price of
    /// its units, or the rent of its time if that is more. A cheat gets no rent.
    function _payOut(bytes32 id, Terms calldata terms, Bid calldata bid, Outcome memory end)
        private
        returns (uint256)
    {
        uint256 held = Math.min(block.timestamp, terms.deadline) - _leases[id].opened;
        uint256 pay = uint256(end.earned) * bid.price;
        if (end.ending != Ending.Slashed && !_leases[id].isCoordinated) {
            pay = Math.max(pay, _rent(terms, bid, held));
        }
        credits[bid.wallet] += pay;

        uint256 fees = _payFee(bid.job, id, msg.sender, _closingFee(terms));
        for (uint256 i = 0; i < terms.committee.length; ++i) {
            if (end.members >> i & 1 == 0) continue;
            fees += _payFee(bid.job, id, terms.committee[i], uint256(end.judged) * terms.fee);
        }
        if (_leases[id].isCoordinated) {
            HandOff storage handOff = handOffs[bid.job];
            fees += _payFee(bid.job, id, handOff.coordinator, uint256(end.earned) * handOff.fee);
        }
        emit Paid(bid.job, id, pay, fees);
        return pay + fees;
    }

    function _payFee(bytes32 job, bytes32 lease, address account, uint256 amount)
        private
        returns (uint256)
    {
        if (amount > 0) {
            credits[account] += amount;
            emit FeePaid(job, lease, account, amount);
        }
        return amount;
    }

    /// @dev Adds what the lease has cost beyond the job's plan: units that were paid a second time,
    /// and for a cheat, the judging of its false units and the closing of a lease too many.
    function _countDamage(bytes32 id, Terms calldata terms, Bid calldata bid, Outcome memory end)
        private
    {
        Job storage job = _jobs[bid.job];
        uint256 redone = job.plan > 0 ? Math.saturatingSub(end.earned, job.planned) : 0;
        job.planned = Math.saturatingSub(job.planned, end.earned).toUint56();
        uint256 unitCost = bid.price;
        if (_leases[id].isCoordinated) unitCost += handOffs[bid.job].fee;
        job.damage += redone * unitCost + _waste(terms, end);
        job.damage += Math.min(redone, end.judged) * _verifierFees(terms, end.members);
    }

    /// @dev Advances the job as much of the bond as redoing could cost, and returns the rest. Every
    /// shard may have built on the first false task until the lease's very last unit. That
    /// bound needs no log, so neither a slow cheat nor a lying member can lower it.
    function _forfeit(bytes32 id, Terms calldata terms, Bid calldata bid, Outcome memory end)
        private
        returns (uint256 burned)
    {
        Job storage job = _jobs[bid.job];
        uint256 most = Math.min(uint256(bid.units - end.earned) * terms.shards, job.plan);
        most *= terms.maxPrice + _unitFees(bid.job, terms, true);
        uint256 advance = Math.min(most + _waste(terms, end), bid.bond);
        job.escrow += advance.toUint128();
        job.advanced += advance;
        burned = bid.bond - advance;
        emit Slashed(bid.job, id, advance, burned);
    }

    /// @dev Refunds a closed job's escrow, but for what was advanced and has not been needed. Once
    /// no lease is left that could need it, that is returned for burning.
    function _refund(bytes32 id, Terms calldata terms) private returns (uint256 burned) {
        Job storage job = _jobs[id];
        if (job.status == Status.Open) return 0;

        uint256 unneeded = Math.min(_idle(job), job.escrow);
        uint256 refund = job.escrow - unneeded;
        address payer = _payer(id, terms);
        credits[payer] += refund;
        emit Refunded(id, payer, refund);
        if (job.reserved == 0 && unneeded > 0) {
            burned = unneeded;
            job.advanced -= burned;
            emit AdvanceBurned(id, burned);
        }
        job.escrow = (unneeded - burned).toUint128();
    }

    function _deposit(uint256 amount) private {
        uint256 before = TOKEN.balanceOf(address(this));
        TOKEN.safeTransferFrom(msg.sender, address(this), amount);
        uint256 delivered = Math.saturatingSub(TOKEN.balanceOf(address(this)), before);
        if (delivered < amount) revert ShortDeposit(amount, delivered);
    }

    /// @dev If the token refuses, the amount stays here for good, which burns it just as well.
    function _burn(uint256 amount) private {
        // slither-disable-next-line unused-return
        if (amount > 0) TOKEN.trySafeTransfer(BURN, amount);
    }

    // Prices.

    /// @dev So that a long job need not reserve weeks of it, rent stops at the price of the lease's
    /// units, or at eight hours' worth if that is more. The miner then leaves.
    function _rent(Terms calldata terms, Bid calldata bid, uint256 time)
        private
        view
        returns (uint256)
    {
        uint256 rate = bid.bond + _closingFee(terms) * RENT_PERIOD_HOURS;
        uint256 most = Math.max(uint256(bid.units) * bid.price, 8 hours * rate / BOND_RENT_PERIOD);
        return Math.min(time * rate / BOND_RENT_PERIOD, most);
    }

    function _closingFee(Terms calldata terms) private view returns (uint256) {
        return terms.maxPrice == 0 && terms.fee == 0 ? 0 : CLOSING_FEE;
    }

    /// @dev Returns the most that one unit costs in fees.
    function _unitFees(bytes32 job, Terms calldata terms, bool coordinated)
        private
        view
        returns (uint256)
    {
        return terms.fee * terms.committee.length + (coordinated ? handOffs[job].fee : 0);
    }

    /// @dev Returns what these members earn for one unit.
    function _verifierFees(Terms calldata terms, uint256 members)
        private
        pure
        returns (uint256 fees)
    {
        for (uint256 i = 0; i < terms.committee.length; ++i) {
            fees += (members >> i & 1) * terms.fee;
        }
    }

    function _waste(Terms calldata terms, Outcome memory end) private view returns (uint256) {
        if (end.ending != Ending.Slashed) return 0;
        return (end.judged - end.earned) * _verifierFees(terms, end.members) + _closingFee(terms);
    }

    function _idle(Job storage job) private view returns (uint256) {
        return Math.saturatingSub(job.advanced, job.damage);
    }

    // Checks.

    function _payer(bytes32 job, Terms calldata terms) private view returns (address) {
        address sponsor = handOffs[job].sponsor;
        return sponsor == address(0) ? terms.poster : sponsor;
    }

    function _requireInCharge(bytes32 job, Terms calldata terms) private view {
        if (_jobs[job].isCoordinated && msg.sender == handOffs[job].coordinator) return;
        address payer = _payer(job, terms);
        if (msg.sender != payer) revert NotThePoster(msg.sender, payer);
    }

    function _requireOwner(address miner) private view {
        if (msg.sender != ownerOf(miner)) revert NotTheOwner(msg.sender, ownerOf(miner));
    }

    function _isMember(Terms calldata terms, address account) private pure returns (bool) {
        for (uint256 i = 0; i < terms.committee.length; ++i) {
            if (terms.committee[i] == account) return true;
        }
        return false;
    }

    function _canBePaid(address account) private view returns (bool) {
        return account != address(0) && account != address(this);
    }

    function _openLease(Terms calldata terms, Bid calldata bid) private view returns (bytes32) {
        bytes32 job = jobId(terms);
        bytes32 lease = leaseId(bid);
        if (bid.job != job) revert WrongJob(job, bid.job);
        if (_leases[lease].status != Status.Open) revert LeaseNotOpen(lease);
        return lease;
    }

    /// @dev Checks for a threshold of distinct members with possible counts, but no signature.
    function _validateTallies(Terms calldata terms, Bid calldata bid, Tally[] calldata tallies)
        private
        pure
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
        }
    }

    /// @dev Counts the tallies that reach the one at `index`.
    function _backers(Tally[] calldata tallies, uint256 index) private pure returns (uint256 n) {
        for (uint256 i = 0; i < tallies.length; ++i) {
            if (tallies[i].earned >= tallies[index].earned) ++n;
        }
    }

    function _requireTally(Terms calldata terms, Tally calldata tally, bytes32 message)
        private
        view
    {
        _requireSigned(terms.committee[tally.member], message, tally.signature);
    }

    /// @dev Closing cannot be undone, so one member's low count must not be able to decide it.
    function _requireCounts(bytes32 lease, Tally calldata tally, Outcome memory end) private pure {
        if (tally.earned != end.earned || tally.judged != end.judged) revert CountsDiffer(lease);
    }
}
