// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

/// @notice The forge cheat codes that these tests use.
interface Vm {
    function addr(uint256 key) external pure returns (address);
    function sign(uint256 key, bytes32 digest) external pure returns (uint8, bytes32, bytes32);
    function eip712HashTypedData(string calldata json) external pure returns (bytes32);
    function toString(address value) external pure returns (string memory);
    function toString(uint256 value) external pure returns (string memory);

    function readFile(string calldata path) external view returns (string memory);
    function parseJsonBytes(string calldata json, string calldata key)
        external
        pure
        returns (bytes memory);

    function prank(address caller) external;
    function warp(uint256 timestamp) external;
    function snapshotState() external returns (uint256);
    function revertToState(uint256 snapshot) external returns (bool);

    function assume(bool condition) external pure;
    function expectEmit(address emitter) external;
    function expectRevert(bytes calldata reason) external;
    function assertTrue(bool condition, string calldata what) external pure;
    function assertEq(bytes32 left, bytes32 right, string calldata what) external pure;
    function assertEq(uint256 left, uint256 right, string calldata what) external pure;
    function assertEq(address left, address right, string calldata what) external pure;
    function assertEq(bytes calldata left, bytes calldata right, string calldata what) external pure;
    function assertLe(uint256 left, uint256 right, string calldata what) external pure;
}

abstract contract Cheats {
    // forge-lint: disable-next-line(screaming-snake-case-const)
    Vm internal constant vm = Vm(0x7109709ECfa91a80626fF3989D68f67F5b1DD12D);

    /// @dev Maps a fuzzer's value into `low..high`, both included.
    function between(uint256 value, uint64 low, uint64 high) internal pure returns (uint64) {
        // forge-lint: disable-next-line(unsafe-typecast)
        return low + uint64(value % (uint256(high - low) + 1));
    }

    /// @dev The `index`-th of many unrelated values that follow from one seed.
    function draw(uint256 seed, uint256 index) internal pure returns (uint256) {
        return uint256(keccak256(abi.encode(seed, index)));
    }
}
