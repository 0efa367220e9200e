// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Bid, Fraud, HandOff, Terms} from "../../src/Messages.sol";

/// @notice EIP-712 spelled out field by field. It shares no code with the contracts, so that a
/// field missing from their hashes shows as a bad signature.
library TypedData {
    function domain(uint256 chain, address market) internal pure returns (bytes32) {
        bytes32 kind = keccak256(
            "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
        );
        return keccak256(abi.encode(kind, keccak256("Tensorbid"), keccak256("1"), chain, market));
    }

    function terms(bytes32 separator, Terms memory t) internal pure returns (bytes32) {
        bytes memory fields = bytes.concat(
            abi.encode(t.poster, t.spec, hashAll(t.committee), t.threshold, t.shards),
            abi.encode(t.budget, t.maxPrice, t.fee, t.deadline, t.salt)
        );
        string memory kind = "Terms(address poster,bytes32 spec,address[] committee,"
            "uint8 threshold,uint16 shards,uint128 budget,uint128 maxPrice,uint128 fee,"
            "uint64 deadline,bytes32 salt)";
        return digest(separator, kind, fields);
    }

    function bid(bytes32 separator, Bid memory b) internal pure returns (bytes32) {
        bytes memory fields = bytes.concat(
            abi.encode(b.job, b.miner, b.wallet, b.price, b.units),
            abi.encode(b.bond, b.speed, b.arithmetic, b.expiry, b.salt)
        );
        string memory kind = "Bid(bytes32 job,address miner,address wallet,uint128 price,"
            "uint64 units,uint128 bond,uint64 speed,bytes32 arithmetic,uint64 expiry,bytes32 salt)";
        return digest(separator, kind, fields);
    }

    function result(bytes32 separator, bytes32 lease, Fraud memory f)
        internal
        pure
        returns (bytes32)
    {
        string memory kind = "Result(bytes32 lease,bytes32 assignment,bytes32 output,bytes32 state)";
        return digest(separator, kind, abi.encode(lease, f.assignment, f.output, f.state));
    }

    function voucher(bytes32 separator, bytes32 lease, uint64 earned, uint64 judged, bool isFinal)
        internal
        pure
        returns (bytes32)
    {
        string memory kind = "Voucher(bytes32 lease,uint64 earned,uint64 judged,bool isFinal)";
        return digest(separator, kind, abi.encode(lease, earned, judged, isFinal));
    }

    function provedVoucher(
        bytes32 separator,
        bytes32 lease,
        uint64 earned,
        uint64 judged,
        uint16 proved
    ) internal pure returns (bytes32) {
        if (proved == 0) return voucher(separator, lease, earned, judged, true);
        string memory kind =
            "Voucher(bytes32 lease,uint64 earned,uint64 judged,bool isFinal,uint16 proved)";
        return digest(separator, kind, abi.encode(lease, earned, judged, true, proved));
    }

    function verdict(bytes32 separator, bytes32 lease, Fraud memory f, uint64 earned, uint64 judged)
        internal
        pure
        returns (bytes32)
    {
        string memory kind = "Verdict(bytes32 lease,bytes32 assignment,bytes32 output,"
            "bytes32 state,uint64 earned,uint64 judged)";
        bytes memory replay = abi.encode(f.assignment, f.replayedOutput, f.replayedState);
        return digest(separator, kind, bytes.concat(lease, replay, abi.encode(earned, judged)));
    }

    function handOff(bytes32 separator, bytes32 job, HandOff memory h)
        internal
        pure
        returns (bytes32)
    {
        string memory kind = "HandOff(bytes32 job,address sponsor,address coordinator,uint128 fee)";
        return digest(separator, kind, abi.encode(job, h.sponsor, h.coordinator, h.fee));
    }

    function committee(
        bytes32 separator,
        uint64 epoch,
        address[] memory members,
        uint8 threshold,
        string[] memory peers
    ) internal pure returns (bytes32) {
        bytes memory hashes;
        for (uint256 i = 0; i < peers.length; ++i) {
            hashes = bytes.concat(hashes, keccak256(bytes(peers[i])));
        }
        bytes memory fields = abi.encode(epoch, hashAll(members), threshold, keccak256(hashes));
        string memory kind =
            "Committee(uint64 epoch,address[] members,uint8 threshold,string[] peers)";
        return digest(separator, kind, fields);
    }

    function hashAll(address[] memory accounts) private pure returns (bytes32) {
        bytes memory words;
        for (uint256 i = 0; i < accounts.length; ++i) {
            words = bytes.concat(words, abi.encode(accounts[i]));
        }
        return keccak256(words);
    }

    function digest(bytes32 separator, string memory kind, bytes memory fields)
        private
        pure
        returns (bytes32)
    {
        bytes32 message = keccak256(bytes.concat(keccak256(bytes(kind)), fields));
        return keccak256(bytes.concat(hex"1901", separator, message));
    }
}
