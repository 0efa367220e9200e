// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";

import {Messages} from "./Messages.sol";

/// @title A network's verifiers, whom only a threshold of themselves can change
abstract contract Verifiers is EIP712 {
    uint256 public constant MAX_COMMITTEE = 9;

    /// @notice The libp2p address of everyone who is or was a verifier.
    mapping(address verifier => string) public peerOf;

    address[] private _members;
    uint8 private _threshold;
    uint64 private _epoch;

    event CommitteeChanged(uint64 indexed epoch, address[] members, uint8 threshold);

    error BadCommittee(uint256 size, uint256 threshold);
    error BadMember(uint256 member);
    error BadSignature(address signer);
    error LengthMismatch(uint256 expected, uint256 given);
    error TooFewTallies(uint256 shown, uint256 threshold);

    constructor(address[] memory members, uint8 threshold, string[] memory peers) {
        _seat(members, threshold, peers);
    }

    /// @notice Replaces the committee of the jobs that open from now on. Anyone may call.
    /// @param members The new verifiers, in ascending order.
    /// @param threshold How many of them must agree: a strict majority.
    /// @param signatures One for each present member, over a `Committee` for the next epoch. That
    /// of a member who has not signed is empty.
    function changeCommittee(
        address[] memory members,
        uint8 threshold,
        string[] memory peers,
        bytes[] calldata signatures
    ) external {
        uint256 size = _members.length;
        if (signatures.length != size) revert LengthMismatch(size, signatures.length);
        bytes32 change = Messages.hashCommittee(_epoch + 1, members, threshold, peers);
        uint256 signed = 0;
        for (uint256 i = 0; i < size; ++i) {
            if (signatures[i].length == 0) continue;
            _requireSigned(_members[i], change, signatures[i]);
            ++signed;
        }
        if (signed < _threshold) revert TooFewTallies(signed, _threshold);

        ++_epoch;
        _seat(members, threshold, peers);
    }

    /// @return epoch How often the committee has been changed.
    function committee()
        external
        view
        returns (uint64 epoch, address[] memory members, uint8 threshold)
    {
        return (_epoch, _members, _threshold);
    }

    function _isCommittee(address[] calldata members, uint8 threshold)
        internal
        view
        returns (bool)
    {
        return threshold == _threshold
            && keccak256(abi.encodePacked(members)) == keccak256(abi.encodePacked(_members));
    }

    function _requireSigned(address signer, bytes32 message, bytes calldata signature)
        internal
        view
    {
        if (!_isSigned(signer, _hashTypedDataV4(message), signature)) {
            revert BadSignature(signer);
        }
    }

    function _isSigned(address signer, bytes32 digest, bytes calldata signature)
        internal
        pure
        returns (bool)
    {
        // The third value only details a failure.
        // slither-disable-next-line unused-return
        (address recovered, ECDSA.RecoverError failure,) =
            ECDSA.tryRecoverCalldata(digest, signature);
        return failure == ECDSA.RecoverError.NoError && recovered == signer;
    }

    function _seat(address[] memory members, uint8 threshold, string[] memory peers) private {
        uint256 size = members.length;
        if (size > MAX_COMMITTEE || threshold > size || 2 * uint256(threshold) <= size) {
            revert BadCommittee(size, threshold);
        }
        if (peers.length != size) revert LengthMismatch(size, peers.length);

        address previous = address(0);
        for (uint256 i = 0; i < size; ++i) {
            if (members[i] <= previous || members[i] == address(this)) revert BadMember(i);
            previous = members[i];
            peerOf[members[i]] = peers[i];
        }
        (_members, _threshold) = (members, threshold);
        emit CommitteeChanged(_epoch, members, threshold);
    }
}
