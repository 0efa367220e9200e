// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Market} from "../src/Market.sol";
import {Bid, Fraud, Tally, Terms} from "../src/Messages.sol";
import {Example} from "./support/Example.sol";
import {TypedData} from "./support/TypedData.sol";

contract SignaturesTest is Example {
    Fraud private fraud;

    function setUp() public override {
        super.setUp();
        startLease();
        fraud = fraudBy(miner, lease);
    }

    function test_theTestsHashAVoucherAsAWalletDoes() public view {
        bytes32 digest = hashAsAWallet(
            "Voucher",
            '{"name":"lease","type":"bytes32"},{"name":"earned","type":"uint64"},'
            '{"name":"judged","type":"uint64"},{"name":"isFinal","type":"bool"}',
            '"earned":3,"judged":4,"isFinal":true,'
            '"lease":"0x0000000000000000000000000000000000000000000000000000000000000005"'
        );
        vm.assertEq(TypedData.voucher(domain, bytes32(uint256(5)), 3, 4, true), digest, "digest");
    }

    function test_theTestsHashACommitteeAsAWalletDoes() public view {
        string[] memory peers = new string[](1);
        peers[0] = "/peer";
        bytes32 digest = hashAsAWallet(
            "Committee",
            '{"name":"epoch","type":"uint64"},{"name":"members","type":"address[]"},'
            '{"name":"threshold","type":"uint8"},{"name":"peers","type":"string[]"}',
            string.concat(
                '"epoch":3,"threshold":1,"peers":["/peer"],"members":["',
                vm.toString(verifiers[0]),
                '"]'
            )
        );
        vm.assertEq(TypedData.committee(domain, 3, committeeOf(1), 1, peers), digest, "digest");
    }

    function testFuzz_idsAreTypedDataDigests(Terms memory anyTerms, Bid memory anyBid) public view {
        vm.assertEq(market.jobId(anyTerms), TypedData.terms(domain, anyTerms), "job");
        vm.assertEq(market.leaseId(anyBid), TypedData.bid(domain, anyBid), "lease");
    }

    function testFuzz_noReplayFromAnotherChain(uint64 chain) public {
        vm.assume(chain != block.chainid);
        assertForeign(TypedData.domain(chain, address(market)));
    }

    function testFuzz_noReplayFromAnotherContract(address other) public {
        vm.assume(other != address(market));
        assertForeign(TypedData.domain(block.chainid, other));
    }

    function testFuzz_noReplayFromAnotherJob(bytes32 salt) public {
        vm.assume(salt != terms.salt);
        bytes32 earlier = lease;
        terms.salt = salt;
        offer();
        hireAs(POSTER, terms, bid, sign(miner, earlier));
        vm.assertTrue(leaseStatus(lease) == Market.Status.Unknown, "skipped");
        hire(terms, bid);
        assertUseless(domain, earlier);
    }

    function testFuzz_noReplayFromAnotherLease(bytes32 salt) public {
        vm.assume(salt != bid.salt);
        bytes32 earlier = lease;
        (bid.salt, bid.bond) = (salt, 100);
        lease = idOf(bid);
        hire(terms, bid);
        assertUseless(domain, earlier);
    }

    function testFuzz_noReplayAsAnotherKind(uint8 count, bool isFinal) public {
        uint64 units = between(count, 0, 100);
        Tally[] memory tallies = vouchers(lease, 2, units, units, isFinal);
        expectBadSignature(verifiers[0]);
        market.redeem(terms, bid, tallies, !isFinal);
        expectBadSignature(verifiers[0]);
        market.slash(terms, bid, tallies, fraud);

        tallies = verdicts(lease, 2, fraud, units, units);
        expectBadSignature(verifiers[0]);
        market.redeem(terms, bid, tallies, isFinal);

        fraud.signature = sign(miner, lease);
        expectBadSignature(miner);
        market.slash(terms, bid, tallies, fraud);
    }

    function testFuzz_signedCountsCannotBeAltered(uint8 earnedSeed, uint8 judgedSeed) public {
        uint64 judged = between(judgedSeed, 0, 100);
        uint64 earned = between(earnedSeed, 0, judged);
        Tally[] memory paid = vouchers(lease, 2, earned + 1, judged, false);
        Tally[] memory convicted = verdicts(lease, 2, fraud, earned, judged + 1);
        for (uint256 i = 0; i < 2; ++i) {
            (paid[i].earned, convicted[i].judged) = (earned, judged);
        }
        expectBadSignature(verifiers[0]);
        market.redeem(terms, bid, paid, false);
        expectBadSignature(verifiers[0]);
        market.slash(terms, bid, convicted, fraud);
    }

    function testFuzz_aVerdictConvictsOnlyItsOwnAssignment(bytes32 assignment) public {
        vm.assume(assignment != fraud.assignment);
        Tally[] memory tallies = verdicts(lease, 2, fraud, 0, 1);
        fraud.assignment = assignment;
        fraud.signature = sign(miner, TypedData.result(domain, lease, fraud));
        expectBadSignature(verifiers[0]);
        market.slash(terms, bid, tallies, fraud);
    }

    function hashAsAWallet(string memory kind, string memory fields, string memory values)
        private
        view
        returns (bytes32)
    {
        string memory types = string.concat(
            '"EIP712Domain":[{"name":"name","type":"string"},{"name":"version","type":"string"},'
            '{"name":"chainId","type":"uint256"},{"name":"verifyingContract","type":"address"}],"',
            kind,
            '":[',
            fields
        );
        string memory rest = string.concat(
            values,
            '},"domain":{"name":"Tensorbid","version":"1","chainId":31337,"verifyingContract":"',
            vm.toString(address(market))
        );
        return vm.eip712HashTypedData(
            string.concat(
                '{"primaryType":"', kind, '","types":{', types, ']},"message":{', rest, '"}}'
            )
        );
    }

    function assertForeign(bytes32 foreign) private {
        Bid memory other = bid;
        other.bond = 100;
        hireAs(POSTER, terms, other, sign(miner, TypedData.bid(foreign, other)));
        vm.assertTrue(leaseStatus(idOf(other)) == Market.Status.Unknown, "skipped");
        assertUseless(foreign, lease);
    }

    /// @dev Vouchers, verdicts and a result, signed in that domain for that lease, fail here.
    function assertUseless(bytes32 signedDomain, bytes32 signedLease) private {
        bytes32 home = domain;
        domain = signedDomain;
        Fraud memory foreignFraud = fraudBy(miner, signedLease);
        Tally[] memory foreignVouchers = vouchers(signedLease, 2, 1, 1, false);
        Tally[] memory foreignVerdicts = verdicts(signedLease, 2, fraud, 0, 1);
        domain = home;

        expectBadSignature(verifiers[0]);
        market.redeem(terms, bid, foreignVouchers, false);
        expectBadSignature(verifiers[0]);
        market.slash(terms, bid, foreignVerdicts, fraudBy(miner, lease));
        expectBadSignature(miner);
        market.slash(terms, bid, verdicts(lease, 2, fraud, 0, 1), foreignFraud);
        slash(0, 1);
    }
}
