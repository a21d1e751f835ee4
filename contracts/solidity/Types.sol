// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

enum Status {
    Unknown,
    Admitted,
    Active,
    Suspended,
    Banned,
    Left
}

/// @notice Where a node's stake is.
enum Place {
    Outside,
    Staked,
    Escrow,
    Pool
}

enum Offence {
    FreeRiding,
    Sybil,
    Backdoor,
    Protocol
}

/// @notice What a measurement measures. Copies and shared data are both evidence of sybils.
enum Test {
    Effort,
    Copy,
    SharedData,
    Trigger
}

/// @notice The part that a commitment played in its round.
enum Part {
    Missing,
    Abstained,
    Unused,
    Excluded,
    Included
}

enum Kernel {
    Skipped,
    WeightedSum,
    TrimmedSum,
    NoisySum,
    Custom
}

struct Hashes {
    bytes32 agreement;
    bytes32 config;
    bytes32 code;
    bytes32 validation;
    bytes32 firstModel;
}

/// @dev `epsilon` counts millionths, and is zero without privacy. `turns` is the most rounds one node may join.
struct Terms {
    uint96 stake;
    uint32 waitSeconds;
    uint32 roundSeconds;
    uint24 nodes;
    uint16 rounds;
    uint16 turns;
    uint32 epsilon;
    bool openRegistration;
    bool penalties;
}

/// @dev Limits count thousandths.
struct Policy {
    int32 effortBelow;
    uint16 cloneLikenessFrom;
    uint16 likenessFrom;
    int32 distinctnessTo;
    int32 triggerFrom;
    uint8 freeRidingStrikes;
    uint8 sybilStrikes;
    uint8 backdoorStrikes;
}

/// @dev One storage slot, since every round reads and writes it for every node that takes part.
struct Member {
    address account;
    Status status;
    uint16 reputation;
    uint16 lastRound;
    uint16 turns;
    uint32 points;
}

struct SignedCommitment {
    uint32 node;
    bytes32 root;
    bytes32 r;
    bytes32 vs;
}

struct Entry {
    uint32 node;
    Part part;
    uint16 weight;
    uint32 clip;
}

struct Outcome {
    uint16 round;
    Kernel kernel;
    uint16 trim;
    uint32 epsilon;
    bytes32 aggregateRoot;
    bytes32 modelHash;
    bytes32 recordHash;
    bytes32 evidenceRoot;
}

/// @dev `other` and `sketches` are for pairs alone; `score` then measures the difference between the two.
struct Evidence {
    Test test;
    uint32 node;
    uint32 other;
    int32 score;
    bytes sketches;
}

/// @notice Evidence that a private round kept behind its evidence root.
struct SealedEvidence {
    uint16 round;
    uint32 index;
    bytes32 salt;
    Evidence evidence;
    bytes32[] proof;
}

struct Opening {
    uint32 index;
    bytes16 salt;
    bytes payload;
    bytes32[] proof;
}
