// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Bits} from "../libraries/Bits.sol";
import {Evidence, Offence, Policy, Test} from "../Types.sol";
import {AuditOrders} from "./AuditOrders.sol";

/// @notice Gathers evidence over rounds. A measurement past the agreed limit is a strike, four turns in a row
/// without one take a strike away, and enough strikes are a penalty.
abstract contract Strikes is AuditOrders {
    /// @notice A node's strikes for one offence, and the round and turn of the last.
    struct Tally {
        uint8 strikes;
        uint16 round;
        uint16 turn;
    }

    Policy internal _policy;
    mapping(uint32 node => mapping(Offence => Tally)) private _tallies;
    mapping(uint32 node => uint16) internal _sybilScores;

    event EvidenceWeighed(uint16 indexed round, Evidence evidence, uint16 likeness);
    event Struck(uint32 indexed node, uint16 round, Offence offence, uint8 strikes);

    error NotAPair();

    /// @notice Publishes one piece of evidence, and says whether it is past the agreed limit.
    function _weigh(uint16 round, Evidence calldata evidence) internal returns (bool past, uint16 likeness) {
        Policy memory limits = _policy;
        int32 score = evidence.score;
        if (_onPair(evidence.test)) {
            require(evidence.node != evidence.other, NotAPair());
            likeness = Bits.likeness(evidence.sketches);
        }
        emit EvidenceWeighed(round, evidence, likeness);
        if (evidence.test == Test.Effort) past = score < limits.effortBelow;
        else if (evidence.test == Test.Trigger) past = score >= limits.triggerFrom;
        else if (evidence.test == Test.Copy) past = likeness >= limits.cloneLikenessFrom && score < limits.effortBelow;
        else past = likeness >= limits.likenessFrom && score <= limits.distinctnessTo;
    }

    /// @notice Counts evidence that is past the limit against one node, and penalises it at the agreed count.
    function _strike(uint32 node, uint16 round, Test test, uint16 likeness) internal {
        (Offence offence, uint8 needed) = _offenceOf(test);
        if (offence == Offence.Sybil) _sybilScores[node] = likeness;
        Tally memory tally = _tallies[node][offence];
        if (round <= tally.round || !_answerable(node, round)) return;
        // Clean turns are taken off here, when next needed, so that honest nodes cost no storage.
        uint16 turn = _members[node].turns;
        uint16 clean = turn > tally.turn ? (turn - tally.turn - 1) / 4 : 0;
        uint8 strikes = 1 + (tally.strikes > clean && _stands(tally.round) ? tally.strikes - uint8(clean) : 0);
        emit Struck(node, round, offence, strikes);
        _tallies[node][offence] = Tally(strikes < needed ? strikes : 0, round, turn);
        if (strikes >= needed && !_spendPass(node, offence)) _penalise(node, round, offence);
    }

    function _onPair(Test test) internal pure returns (bool) {
        return test == Test.Copy || test == Test.SharedData;
    }

    function _offenceOf(Test test) private view returns (Offence, uint8 strikesNeeded) {
        if (test == Test.Effort) return (Offence.FreeRiding, _policy.freeRidingStrikes);
        if (test == Test.Trigger) return (Offence.Backdoor, _policy.backdoorStrikes);
        return (Offence.Sybil, _policy.sybilStrikes);
    }
}
