// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

/// @notice What a poster commits to. Its EIP-712 digest is the job's id.
/// @param spec Digest of the job's description, which travels off chain.
/// @param committee The network's verifiers when the job opens. All its leases settle under them.
/// @param threshold How many of them must agree.
/// @param shards How many leases work side by side, and so may redo their work after a fraud.
/// @param maxPrice The most that a bid may ask for one unit of work.
/// @param fee What a verifier earns for one unit that the committee has judged, if it did its share.
/// @param deadline Hiring ends at this time, and the claim window begins.
/// @param salt Tells otherwise equal jobs apart.
struct Terms {
    address poster;
    bytes32 spec;
    address[] committee;
    uint8 threshold;
    uint16 shards;
    uint128 budget;
    uint128 maxPrice;
    uint128 fee;
    uint64 deadline;
    bytes32 salt;
}

/// @notice What a miner commits to. Its EIP-712 digest is the lease's id, so it is used only once.
/// @param wallet Where the miner's pay goes.
/// @param price Pay for one unit of work.
/// @param units The most work that the lease covers.
/// @param speed The miner's own estimate, in operations a second. Only the auction reads it.
/// @param arithmetic Names what fixes the bits of the miner's results. Only verifiers read it.
/// @param expiry The bid cannot be hired after this time.
struct Bid {
    bytes32 job;
    address miner;
    address wallet;
    uint128 price;
    uint64 units;
    uint128 bond;
    uint64 speed;
    bytes32 arithmetic;
    uint64 expiry;
    bytes32 salt;
}

/// @notice One verifier's signed count of a lease's work so far.
/// @param member The verifier's position in the committee.
/// @param earned Units that the miner is owed.
/// @param judged Units that the committee is owed its fee for, whatever the verdict on them.
/// @param signature Over a `Voucher` or a `Verdict` with these counts.
struct Tally {
    uint8 member;
    uint64 earned;
    uint64 judged;
    bytes signature;
}

/// @notice Who runs a job whose poster has handed it off. `Terms.poster` is then a key that was
/// made for the job. It signs assignments, and has no power here.
/// @param sponsor Pays the budget, and gets every refund.
/// @param fee What the coordinator earns for one unit that a miner whom it hired has earned.
struct HandOff {
    address sponsor;
    address coordinator;
    uint128 fee;
}

/// @notice A result that a miner signed, beside what the committee's replay gave.
struct Fraud {
    bytes32 assignment;
    bytes32 output;
    bytes32 state;
    bytes signature;
    bytes32 replayedOutput;
    bytes32 replayedState;
}

/// @title EIP-712 struct hashes of everything that the market reads
library Messages {
    bytes32 private constant TERMS = keccak256(
        "Terms(address poster,bytes32 spec,address[] committee,uint8 threshold,uint16 shards,"
        "uint128 budget,uint128 maxPrice,uint128 fee,uint64 deadline,bytes32 salt)"
    );
    bytes32 private constant BID = keccak256(
        "Bid(bytes32 job,address miner,address wallet,uint128 price,uint64 units,uint128 bond,"
        "uint64 speed,bytes32 arithmetic,uint64 expiry,bytes32 salt)"
    );
    bytes32 private constant RESULT =
        keccak256("Result(bytes32 lease,bytes32 assignment,bytes32 output,bytes32 state)");
    bytes32 private constant VOUCHER =
        keccak256("Voucher(bytes32 lease,uint64 earned,uint64 judged,bool isFinal)");
    bytes32 private constant PROVED_VOUCHER =
        keccak256("Voucher(bytes32 lease,uint64 earned,uint64 judged,bool isFinal,uint16 proved)");
    bytes32 private constant HAND_OFF =
        keccak256("HandOff(bytes32 job,address sponsor,address coordinator,uint128 fee)");
    bytes32 private constant COMMITTEE =
        keccak256("Committee(uint64 epoch,address[] members,uint8 threshold,string[] peers)");
    bytes32 private constant VERDICT = keccak256(
        "Verdict(bytes32 lease,bytes32 assignment,bytes32 output,bytes32 state,uint64 earned,"
        "uint64 judged)"
    );

    function hashTerms(Terms memory terms) internal pure returns (bytes32) {
        return keccak256(
            abi.encode(
                TERMS,
                terms.poster,
                terms.spec,
                keccak256(abi.encodePacked(terms.committee)),
                terms.threshold,
                terms.shards,
                terms.budget,
                terms.maxPrice,
                terms.fee,
                terms.deadline,
                terms.salt
            )
        );
    }

    function hashBid(Bid calldata bid) internal pure returns (bytes32) {
        return keccak256(abi.encode(BID, bid));
    }

    function hashResult(bytes32 lease, Fraud calldata fraud) internal pure returns (bytes32) {
        return keccak256(abi.encode(RESULT, lease, fraud.assignment, fraud.output, fraud.state));
    }

    /// @dev A voucher that names no proved members has no such field.
    function hashVoucher(bytes32 lease, Tally calldata tally, bool isFinal, uint16 proved)
        internal
        pure
        returns (bytes32)
    {
        bytes memory counts = abi.encode(lease, tally.earned, tally.judged, isFinal);
        if (proved == 0) return keccak256(bytes.concat(VOUCHER, counts));
        return keccak256(bytes.concat(PROVED_VOUCHER, counts, abi.encode(proved)));
    }

    function hashHandOff(bytes32 job, HandOff calldata handOff) internal pure returns (bytes32) {
        return keccak256(abi.encode(HAND_OFF, job, handOff));
    }

    function hashCommittee(
        uint64 epoch,
        address[] memory members,
        uint8 threshold,
        string[] memory peers
    ) internal pure returns (bytes32) {
        bytes32[] memory hashed = new bytes32[](peers.length);
        for (uint256 i = 0; i < peers.length; ++i) {
            hashed[i] = keccak256(bytes(peers[i]));
        }
        return keccak256(
            abi.encode(
                COMMITTEE,
                epoch,
                keccak256(abi.encodePacked(members)),
                threshold,
                keccak256(abi.encodePacked(hashed))
            )
        );
    }

    function hashVerdict(bytes32 lease, Tally calldata tally, Fraud calldata fraud)
        internal
        pure
        returns (bytes32)
    {
        return keccak256(
            abi.encode(
                VERDICT,
                lease,
                fraud.assignment,
                fraud.replayedOutput,
                fraud.replayedState,
                tally.earned,
                tally.judged
            )
        );
    }
}
