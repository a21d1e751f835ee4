// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

/// @notice A node's standing.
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

/// @notice What a node is penalised for.
enum Offence {
    FreeRiding,
    Sybil,
    Backdoor,
    Protocol,
    SiteAudit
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

/// @notice The arithmetic that combines a round's updates.
enum Kernel {
    Skipped,
    WeightedSum,
    TrimmedSum,
    SignVote,
    NoisySum,
    Custom,
    HiddenSum,
    Smoothed
}

/// @notice The hashes of what was agreed.
struct Hashes {
    bytes32 agreement;
    bytes32 config;
    bytes32 code;
    bytes32 validation;
    bytes32 firstModel;
}

/// @notice The terms that the contract enforces.
/// @dev `epsilon` counts millionths, and is zero without privacy. `turns` is the most rounds one node may join.
/// With `auditorsCloseWindows`, a round can no longer be challenged once every auditor has approved it.
struct Terms {
    uint32 waitSeconds;
    uint32 roundSeconds;
    uint32 challengeSeconds;
    uint24 nodes;
    uint16 rounds;
    uint16 turns;
    uint32 epsilon;
    Kernel kernel;
    bool openRegistration;
    bool penalties;
    bool auditorsCloseWindows;
    uint96 stake;
    uint96 bond;
    uint96 deposit;
}

/// @notice All that an amendment can change. Amounts, waiting times and the privacy budget are not among it.
/// @dev The hashes are those of `Hashes`. They are zero in an extension, which keeps the project as it is.
struct Amendment {
    bytes32 config;
    bytes32 code;
    bytes32 validation;
    uint32 roundSeconds;
    uint24 nodes;
    uint16 rounds;
    Kernel kernel;
}

/// @notice When a measurement is a strike, and how many strikes make a penalty.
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

/// @notice A node, as `members` gives it. `points` are those of the current reward period.
struct Member {
    address account;
    Status status;
    uint16 reputation;
    uint16 lastRound;
    uint16 turns;
    uint32 points;
}

/// @notice A node, as it is stored. `points` are those of the reward period `period`.
/// @dev One storage slot, since every round reads and writes it for every node that takes part.
struct StoredMember {
    address account;
    Status status;
    uint16 reputation;
    uint16 lastRound;
    uint16 turns;
    uint32 points;
    uint8 period;
}

/// @notice The contracts whose code a federation runs, beside its own.
struct Modules {
    address referee;
    address membership;
    address payouts;
    address penalties;
    address disputes;
    address amendments;
    address siteAudits;
}

/// @notice An ECDSA signature.
/// @dev In ERC-2098's compact form.
struct Signature {
    bytes32 r;
    bytes32 vs;
}

/// @notice One node's commitment, and what the round did with it.
struct Entry {
    uint32 node;
    Part part;
    uint16 weight;
    uint32 clip;
    bytes32 root;
}

/// @notice A round's result.
/// @dev `parameter` is the count trimmed on each side, or the sign vote's step as a negative power of two.
struct Outcome {
    uint16 round;
    Kernel kernel;
    uint16 parameter;
    uint32 epsilon;
    bytes32 aggregateRoot;
    bytes32 modelHash;
    bytes32 recordHash;
    bytes32 evidenceRoot;
}

/// @notice One measurement against a node or a pair.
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

/// @notice In how many of its standing turns a node abstained, as a private round kept it behind its evidence root.
struct SealedAbstentions {
    uint32 index;
    bytes32 salt;
    uint32 node;
    uint16 abstained;
    uint16 turns;
    bytes32[] proof;
}

/// @notice One chunk of a Merkle tree, with its proof.
/// @dev Only an update's chunks are salted.
struct Opening {
    uint32 index;
    bytes16 salt;
    bytes payload;
    bytes32[] proof;
}

/// @notice All that a round's digest binds.
struct RoundData {
    bytes32 previousModel;
    Outcome outcome;
    Entry[] entries;
}

/// @notice One coordinate, and its chunk in the previous model, in the aggregate, and in `others`: either each
/// update that has weight, or the next model alone.
struct Challenge {
    uint256 offset;
    Opening model;
    Opening aggregate;
    Opening[] others;
}
