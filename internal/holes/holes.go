// Package holes tracks the log positions that a reader has passed without
// seeing, and decides when one can no longer be filled. It does no I/O.
//
// A writer has a transaction id before it draws a position. So a transaction id
// taken after a hole was noticed, its stamp, is above that of whoever drew it.
// Once a read that covers the hole finds nothing running below the stamp and
// still lacks the row, the hole is dead.
package holes

import (
	"math"
	"slices"
)

// A Range is the positions from Low to High, both included.
type Range struct{ Low, High int64 }

type hole struct {
	Range
	stamp  uint64 // 0 until stamped
	misses int    // reads that covered it since then
}

// parkAfter keeps short transactions from parking holes, which costs a second
// read when they end.
const parkAfter = 3

// A Tracker is a reader's place in the log. Beside a long transaction no hole
// can die, so old holes are parked: left out of reads until one of the
// transactions that could fill them ends.
type Tracker struct {
	high int64
	// parked lies below open. It only grows or is replaced, so views can share it.
	parked   []Range
	watched  []uint64
	parkedAt uint64 // the highest stamp among parked
	open     []hole
}

// New resumes from a highest position and the ascending holes below it.
func New(high int64, holes []Range) *Tracker {
	t := &Tracker{high: high}
	for _, r := range holes {
		t.open = append(t.open, hole{Range: r})
	}
	return t
}

// Holes returns the holes in two ascending parts, which later calls leave unchanged.
func (t *Tracker) Holes() [2][]Range { return [2][]Range{t.parked, t.openRanges()} }

// Wanted returns the ranges that the next read must cover, in one snapshot and in order.
func (t *Tracker) Wanted() []Range { return append(t.openRanges(), Range{t.high + 1, math.MaxInt64}) }

func (t *Tracker) openRanges() []Range {
	ranges := make([]Range, len(t.open), len(t.open)+1)
	for i, h := range t.open {
		ranges[i] = h.Range
	}
	return ranges
}

// NeedsStamp reports whether some hole has no stamp yet.
func (t *Tracker) NeedsStamp() bool { return len(t.open) > 0 && t.open[len(t.open)-1].stamp == 0 }

// Stamp records a transaction id that was taken after the last read.
func (t *Tracker) Stamp(id uint64) {
	for i := len(t.open) - 1; i >= 0 && t.open[i].stamp == 0; i-- {
		t.open[i].stamp = id
	}
}

// Advance takes the ascending positions that a read of Wanted found. A full read
// stopped at a limit, and so says nothing of what lies above its last row.
//
// It returns false if the read must be thrown away and made again, because a
// parked hole may hold an earlier version of a stream that the read found.
func (t *Tracker) Advance(snapshot Snapshot, found []int64, full bool) bool {
	if slices.ContainsFunc(t.watched, func(id uint64) bool { return !slices.Contains(snapshot.Running, id) }) {
		t.unpark()
		return false
	}
	covered := int64(math.MaxInt64)
	if full {
		covered = found[len(found)-1]
	}
	before := t.open
	if len(found) > 0 && found[len(found)-1] > t.high {
		before = append(before, hole{Range: Range{t.high + 1, found[len(found)-1]}})
		t.high = found[len(found)-1]
	}
	oldest := slices.Min(append([]uint64{snapshot.Max}, snapshot.Running...))
	t.open = nil
	keep := func(h hole) {
		switch {
		case h.Low > h.High || oldest == Quiet.Max:
			return
		case h.stamp == 0 || h.High > covered || h.stamp >= snapshot.Max:
			h.misses = 0
		case h.stamp < oldest:
			return
		default:
			h.misses++
		}
		t.open = append(t.open, h)
	}
	for _, h := range before {
		for ; len(found) > 0 && found[0] <= h.High; found = found[1:] {
			below := h
			below.High, h.Low = found[0]-1, found[0]+1
			keep(below)
		}
		keep(h)
	}
	t.park(snapshot)
	return true
}

func (t *Tracker) park(snapshot Snapshot) {
	n := 0
	for ; n < len(t.open) && t.open[n].misses >= parkAfter; n++ {
		t.parked = append(t.parked, t.open[n].Range)
		t.parkedAt = max(t.parkedAt, t.open[n].stamp)
	}
	if n > 0 {
		t.open, t.watched = t.open[n:], snapshot.runningBelow(t.parkedAt)
	}
}

func (t *Tracker) unpark() {
	open := make([]hole, 0, len(t.parked)+len(t.open))
	for _, r := range t.parked {
		open = append(open, hole{Range: r, stamp: t.parkedAt})
	}
	*t = Tracker{high: t.high, open: append(open, t.open...)}
}
