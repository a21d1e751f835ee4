// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Bits} from "./Bits.sol";
import {Cases} from "./Cases.sol";
import {Evidence, Offence, Policy, Test} from "./Types.sol";

/// @notice Gathers evidence over rounds. A measurement past the agreed limit is a strike, four turns in a row
/// without one take a strike away, and enough strikes are a penalty.
abstract contract Strikes is Cases {
    struct Tally {
        uint8 strikes;
        uint16 round;
        uint16 turn;
    }

    uint256 internal constant MAX_PAIRS = 16;

    Policy private _policy;
    mapping(uint32 node => mapping(Offence => Tally)) private _tallies;
    /// @notice The likeness, in thousandths, of the last pair that counted against a node.
    mapping(uint32 node => uint16) public sybilScore;

    event EvidenceWeighed(uint16 indexed round, Evidence evidence, uint16 likeness);
    event Struck(uint32 indexed node, uint16 round, Offence offence, uint8 strikes);

    error NotAPair();

    constructor(Policy memory agreed) {
        _policy = agreed;
    }

    function policy() external view returns (Policy memory) {
        return _policy;
    }

    function _weigh(uint16 round, Evidence calldata evidence) internal {
        Policy memory limits = _policy;
        (Test test, int32 score) = (evidence.test, evidence.score);
        uint16 likeness = _onPair(test) ? Bits.likeness(evidence.sketches) : 0;
        emit EvidenceWeighed(round, evidence, likeness);
        if (test == Test.Effort) {
            if (score >= limits.effortBelow) return;
            _strike(evidence.node, round, Offence.FreeRiding, limits.freeRidingStrikes, true);
        } else if (test == Test.Trigger) {
            if (score < limits.triggerFrom) return;
            _strike(evidence.node, round, Offence.Backdoor, limits.backdoorStrikes, false);
        } else {
            require(evidence.node != evidence.other, NotAPair());
            bool clones = test == Test.Copy;
            bool alike = clones
                ? likeness >= limits.cloneLikenessFrom && score < limits.effortBelow
                : likeness >= limits.likenessFrom && score <= limits.distinctnessTo;
            if (!alike) return;
            sybilScore[evidence.node] = sybilScore[evidence.other] = likeness;
            _strike(evidence.node, round, Offence.Sybil, limits.sybilStrikes, clones);
            _strike(evidence.other, round, Offence.Sybil, limits.sybilStrikes, clones);
        }
    }

    function _onPair(Test test) internal pure returns (bool) {
        return test == Test.Copy || test == Test.SharedData;
    }

    function _strike(uint32 node, uint16 round, Offence offence, uint8 needed, bool conclusive) private {
        Tally memory tally = _tallies[node][offence];
        if (round <= tally.round || !_answerable(node, round)) return;
        // Clean turns are taken off here, when next needed, so that honest nodes cost no storage.
        uint16 turn = _members[node].turns;
        uint16 clean = turn > tally.turn ? (turn - tally.turn - 1) / 4 : 0;
        uint8 strikes = 1 + (tally.strikes > clean && _stands(tally.round) ? tally.strikes - uint8(clean) : 0);
        emit Struck(node, round, offence, strikes);
        _tallies[node][offence] = Tally(strikes < needed ? strikes : 0, round, turn);
        if (strikes >= needed) _penalise(node, round, offence, conclusive);
    }
}
