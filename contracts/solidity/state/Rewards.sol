// SPDX-License-Identifier: Apache-2.0
pragma solidity ^0.8.28;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {StoredMember} from "../Types.sol";
import {Stakes} from "./Stakes.sol";

/// @notice The reward pool. The run is cut into periods, a new one at each amendment and each change of officials,
/// and each period's money is shared by the points earned in it. So nothing that the owner does later can dilute or
/// hold up what earlier rounds have earned.
/// @dev A period closes when it is first paid out, which fixes its points. Forfeits can reach it later, and are then
/// shared in the same way, so that nobody's reward waits for another's case.
abstract contract Rewards is Stakes {
    /// @notice One reward period.
    /// @dev `total` is the owner's `funding` and all forfeits, paid out or not. `pointsWaiting` are those of the nodes
    /// that have not collected since `version` last rose. If nobody has points, the funding goes back to the owner
    /// and each of the first `equalAmong` nodes to stake, unless it is banned, has one point.
    struct Period {
        uint64 points;
        uint64 pointsWaiting;
        uint32 version;
        uint32 equalAmong;
        uint16 trainedBefore;
        uint16 endDepth;
        bool closed;
        uint256 funding;
        uint256 total;
        uint256 unpaid;
    }

    /// @notice One node's points in a period, and what it has been paid for them.
    /// @dev `points` is unused while the node's own storage slot holds this period's.
    struct Share {
        uint32 points;
        uint32 version;
        uint192 paid;
    }

    uint256 private constant MAX_PERIODS = 256;

    /// @dev The round at the top of `_savedScores`. Declared first, to share a slot that is already in use.
    uint16 internal _lastScoredRound;
    Period[] internal _periods;
    mapping(uint32 node => mapping(uint256 period => Share)) internal _shares;
    /// @dev The top of a stack of earlier scores, kept as a hash chain whose contents are in `ScoresSaved` events.
    bytes32 internal _savedScores;

    event ScoresSaved(uint16 indexed round, bytes32 previous, uint16 previousRound, bytes scores);

    error TooManyPeriods();
    error VoidScoresRemain();

    /// @notice Starts a reward period with this funding.
    function _startPeriod(uint256 funding) internal {
        uint256 count = _periods.length;
        require(count < MAX_PERIODS, TooManyPeriods());
        if (count > 0) _periods[count - 1].endDepth = _depth;
        Period storage period = _periods.push();
        period.trainedBefore = _rounds[_tip()].trained;
        (period.funding, period.total, period.unpaid) = (funding, funding, funding);
    }

    /// @notice Ends the current period where it has points, and moves the funding of the rounds to come to a new one.
    function _splitPeriod() internal {
        Period storage period = _periods[_periods.length - 1];
        if (period.closed || period.points == 0 || _progress.phase == Phase.Finished) return;
        uint256 agreed = Math.saturatingSub(_terms.rounds, period.trainedBefore);
        uint256 toCome = Math.min(agreed, Math.saturatingSub(_terms.rounds, _rounds[_tip()].trained));
        uint256 moved = agreed == 0 ? 0 : period.funding * toCome / agreed;
        period.funding -= moved;
        period.total -= moved;
        period.unpaid -= moved;
        _startPeriod(moved);
    }

    /// @return The period in which points are earned now. A run that resumes after it was paid out starts a new one.
    function _openPeriod() internal returns (uint8) {
        if (_periods[_periods.length - 1].closed) _startPeriod(0);
        return uint8(_periods.length - 1);
    }

    /// @notice Adds a forfeit to the period of the round that it was for.
    function _addToPool(uint16 round, uint256 amount) internal {
        Period storage period = _periods[_rounds[round].period];
        period.total += amount;
        period.unpaid += amount;
        if (period.closed) _shareAgain(period);
    }

    /// @notice Records the scores that a round changes, so that they can be restored if it is overturned.
    function _saveScores(uint16 round, bytes memory scores) internal {
        emit ScoresSaved(round, _savedScores, _lastScoredRound, scores);
        _savedScores = keccak256(abi.encode(_savedScores, _lastScoredRound, scores));
        _lastScoredRound = round;
    }

    /// @notice Whether some void round's points have not been taken back yet.
    function _voidScoresRemain() internal view returns (bool) {
        return _lastScoredRound > _tip();
    }

    function _pointsIn(uint32 node, uint256 index) internal view returns (uint32) {
        uint32 equalAmong = _periods[index].equalAmong;
        if (equalAmong > 0) {
            uint32 order = _holdings[node].order;
            return order != 0 && order <= equalAmong ? 1 : 0;
        }
        StoredMember storage member = _members[node];
        return member.period == index ? member.points : _shares[node][index].points;
    }

    /// @dev Only for a period that is not closed.
    function _setPoints(uint32 node, uint256 index, uint32 points) internal {
        Period storage period = _periods[index];
        period.points = period.points - _pointsIn(node, index) + points;
        if (_members[node].period == index) _members[node].points = points;
        else _shares[node][index].points = points;
    }

    /// @notice Gives whatever a banned node has not collected to the others.
    function _dropPoints(uint32 node) internal {
        ++_nodesBanned;
        for (uint256 index; index < _periods.length; ++index) {
            Period storage period = _periods[index];
            uint32 points = _pointsIn(node, index);
            if (points == 0) continue;
            period.points -= points;
            period.total -= _shares[node][index].paid;
            if (period.closed) _shareAgain(period);
        }
        _members[node].points = 0;
    }

    /// @notice Closes a period once it is over and none of its rounds can be challenged.
    function _closeIfDue(uint256 index) internal {
        Period storage period = _periods[index];
        if (period.closed || _voidScoresRemain()) return;
        bool latest = index == _periods.length - 1;
        uint16 last = latest ? _progress.lastTrained : _line[Math.min(period.endDepth, _depth)];
        bool audited = (!latest || _progress.phase == Phase.Finished) && _approved(last);
        bool waited = _waited(latest ? _progress.lastActive : _rounds[last].finalisedAt);
        if (_challengeable(last) || !(audited || waited)) return;
        period.closed = true;
        if (period.points == 0) {
            // Nodes must not go on to train for a reward that is gone.
            if (latest && period.funding > 0 && _progress.phase != Phase.Finished) _finish();
            _returnToOwner(period, period.funding);
        }
        _shareAgain(period);
    }

    /// @return amount What is due to a node from a closed period, now marked as paid.
    function _takeShare(uint32 node, uint256 index) internal returns (uint256 amount) {
        Period storage period = _periods[index];
        Share storage share = _shares[node][index];
        uint32 points = _pointsIn(node, index);
        if (points == 0 || share.version == period.version) return 0;
        period.pointsWaiting -= points;
        // The last to collect also takes the few wei that rounding has left.
        amount = period.pointsWaiting == 0
            ? period.unpaid
            : Math.min(period.unpaid, Math.saturatingSub(period.total * points / period.points, share.paid));
        period.unpaid -= amount;
        share.paid += uint192(amount);
        share.version = period.version;
    }

    /// @notice Lets every node collect again from a closed period whose money or points have changed.
    function _shareAgain(Period storage period) private {
        if (period.points == 0) {
            period.total = period.unpaid;
            period.equalAmong = _nodesEverStaked;
            period.points = _nodesEverStaked - _nodesBanned;
        }
        if (period.points == 0) _returnToOwner(period, period.unpaid);
        period.pointsWaiting = period.points;
        ++period.version;
    }

    function _returnToOwner(Period storage period, uint256 amount) private {
        period.total -= amount;
        period.unpaid -= amount;
        _credit[_owner] += amount;
    }
}
