// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";

import {Market} from "../../src/Market.sol";
import {Bid, Fraud, HandOff, Tally, Terms} from "../../src/Messages.sol";
import {Cheats} from "./Cheats.sol";
import {TypedData} from "./TypedData.sol";

/// @notice A deployed market, and everything that posters, miners and verifiers do with it.
abstract contract Parties is Cheats {
    uint64 internal constant START = 1_000_000;
    uint64 internal constant WINDOW = 1 days;
    uint256 internal constant SUPPLY = type(uint128).max;
    uint128 internal constant CLOSING_FEE = 40;
    address internal constant BURN = address(0xdEaD);
    address internal constant CLOSER = address(0xC105E);

    ERC20 internal token;
    Market internal market;
    /// @dev The domain that the parties sign in.
    bytes32 internal domain;
    /// @dev Ten, in ascending order: one more than a committee may have.
    address[] internal verifiers;
    mapping(address account => uint256) internal keys;

    /// @dev The network starts with the first three verifiers, of whom two must agree.
    function deploy(ERC20 money) internal {
        vm.warp(START);
        for (uint256 i = 0; i < 10; ++i) {
            verifiers.push(signer(100 + i));
            for (uint256 j = i; j > 0 && verifiers[j] < verifiers[j - 1]; --j) {
                (verifiers[j], verifiers[j - 1]) = (verifiers[j - 1], verifiers[j]);
            }
        }
        token = money;
        market = new Market(token, WINDOW, CLOSING_FEE, committeeOf(3), 2, new string[](3));
        domain = TypedData.domain(block.chainid, address(market));
    }

    /// @dev A threshold of the present members sign, and the others do not.
    function changeCommittee(address[] memory members, uint8 threshold) internal {
        (uint64 epoch,, uint8 needed) = market.committee();
        string[] memory peers = new string[](members.length);
        bytes32 change = TypedData.committee(domain, epoch + 1, members, threshold, peers);
        market.changeCommittee(members, threshold, peers, approvals(needed, change));
    }

    /// @dev Returns a signature from each of the first `count` present members, and no other's.
    function approvals(uint256 count, bytes32 change) internal view returns (bytes[] memory all) {
        (, address[] memory present,) = market.committee();
        all = new bytes[](present.length);
        for (uint256 i = 0; i < count; ++i) {
            all[i] = sign(present[i], change);
        }
    }

    function signer(uint256 key) internal returns (address account) {
        account = vm.addr(key);
        keys[account] = key;
    }

    function committeeOf(uint256 size) internal view returns (address[] memory committee) {
        committee = new address[](size);
        for (uint256 i = 0; i < size; ++i) {
            committee[i] = verifiers[i];
        }
    }

    function fund(address account, uint256 amount) internal {
        vm.assertTrue(token.transfer(account, amount), "funded");
        vm.prank(account);
        token.approve(address(market), amount);
    }

    function addStake(address miner, uint128 amount) internal {
        fund(miner, amount);
        vm.prank(miner);
        market.stake(amount);
    }

    function openJob(Terms memory terms, uint64 plan) internal returns (bytes32) {
        fund(terms.poster, terms.budget);
        vm.prank(terms.poster);
        market.open(terms, plan);
        return TypedData.terms(domain, terms);
    }

    function openHandedOff(Terms memory terms, uint64 plan, HandOff memory handOff)
        internal
        returns (bytes32 job)
    {
        job = TypedData.terms(domain, terms);
        bytes memory signature = sign(terms.poster, TypedData.handOff(domain, job, handOff));
        fund(handOff.sponsor, terms.budget);
        vm.prank(handOff.sponsor);
        market.openHandedOff(terms, plan, handOff, signature);
    }

    function hire(Terms memory terms, Bid memory bid) internal {
        hireAs(terms.poster, terms, bid, sign(bid.miner, idOf(bid)));
    }

    function hireAs(address caller, Terms memory terms, Bid memory bid, bytes memory signature)
        internal
    {
        Bid[] memory bids = new Bid[](1);
        bytes[] memory signatures = new bytes[](1);
        (bids[0], signatures[0]) = (bid, signature);
        vm.prank(caller);
        market.hire(terms, bids, signatures);
    }

    function sign(address account, bytes32 digest) internal view returns (bytes memory) {
        (uint8 v, bytes32 r, bytes32 s) = vm.sign(keys[account], digest);
        return abi.encodePacked(r, s, v);
    }

    /// @dev The same tally from `count` members in a row, from position `first` on.
    function agreeing(
        address[] memory committee,
        uint8 first,
        uint8 count,
        uint64 earned,
        uint64 judged,
        bytes32 digest
    ) internal view returns (Tally[] memory tallies) {
        tallies = new Tally[](count);
        for (uint8 i = 0; i < count; ++i) {
            tallies[i].signature = sign(committee[first + i], digest);
            (tallies[i].member, tallies[i].earned, tallies[i].judged) = (first + i, earned, judged);
        }
    }

    function fraudBy(address miner, bytes32 lease) internal view returns (Fraud memory fraud) {
        fraud.assignment = keccak256("assignment");
        (fraud.output, fraud.replayedOutput) = (keccak256("fake output"), keccak256("output"));
        (fraud.state, fraud.replayedState) = (keccak256("fake state"), keccak256("state"));
        fraud.signature = sign(miner, TypedData.result(domain, lease, fraud));
    }

    function idOf(Bid memory bid) internal view returns (bytes32) {
        return TypedData.bid(domain, bid);
    }

    function escrowOf(bytes32 job) internal view returns (uint128 escrow) {
        (, escrow) = market.jobs(job);
    }

    function jobStatus(bytes32 job) internal view returns (Market.Status status) {
        (status,) = market.jobs(job);
    }

    function leaseStatus(bytes32 lease) internal view returns (Market.Status status) {
        (status,,) = market.leases(lease);
    }

    function wealth(address account) internal view returns (uint256) {
        return token.balanceOf(account) + market.credits(account);
    }
}
