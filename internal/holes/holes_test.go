package holes

import (
	"flag"
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	// The command line, which is parsed later, can choose others.
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.checks", "2000")
	_ = flag.Set("rapid.steps", "80")
	_ = flag.Set("rapid.nofailfile", "true")
	os.Exit(m.Run())
}

// A database hands out transaction ids and positions as PostgreSQL does.
type database struct {
	lastID, lastEnded uint64
	lastPosition      int64
	running           map[uint64][]int64 // the positions that each has drawn
	unread            []int64            // committed, ascending
}

func (d *database) begin() uint64 {
	d.lastID++
	d.running[d.lastID] = nil
	return d.lastID
}

func (d *database) end(id uint64, commit bool) {
	if commit {
		d.unread = slices.Sorted(slices.Values(append(d.unread, d.running[id]...)))
	}
	d.lastEnded = max(d.lastEnded, id)
	delete(d.running, id)
}

// snapshot lists no transaction above the last that ended.
func (d *database) snapshot() Snapshot {
	s := Snapshot{Max: d.lastEnded + 1}
	s.Running = slices.DeleteFunc(slices.Sorted(maps.Keys(d.running)), func(id uint64) bool { return id >= s.Max })
	return s
}

func within(ranges []Range, position int64) bool {
	return slices.ContainsFunc(ranges, func(r Range) bool { return r.Low <= position && position <= r.High })
}

// Each read must return exactly the lowest committed positions not yet read. That
// is no loss, no repeat, no waiting, and version order within every stream.
func TestEachReadFindsTheLowestUnreadCommits(t *testing.T) {
	var sawParked, sawReread bool
	rapid.Check(t, func(t *rapid.T) {
		db, tracker := &database{running: map[uint64][]int64{}}, New(0, nil)
		var read []int64
		holes := func() []Range {
			parts := tracker.Holes()
			return slices.Concat(parts[:]...)
		}
		next := func(limit int, stamp bool) {
			if stamp && tracker.NeedsStamp() {
				id := db.begin()
				db.end(id, true)
				tracker.Stamp(id)
			}
			for {
				wanted := tracker.Wanted()
				require.False(t, slices.ContainsFunc(read, func(p int64) bool { return within(wanted, p) }), "it would read a row again")
				found := slices.DeleteFunc(slices.Clone(db.unread), func(p int64) bool { return !within(wanted, p) })
				found = found[:min(limit, len(found))]
				if tracker.Advance(db.snapshot(), found, len(found) == limit) {
					require.True(t, slices.Equal(db.unread[:min(limit, len(db.unread))], found), "found %v of %v", found, db.unread)
					db.unread, read = db.unread[len(found):], append(read, found...)
					sawParked = sawParked || len(tracker.parked) > 0
					return
				}
				sawReread = true
			}
		}
		onRunning := func(act func(id uint64)) func(*rapid.T) {
			return func(t *rapid.T) {
				if len(db.running) == 0 {
					db.begin()
				}
				act(rapid.SampledFrom(slices.Sorted(maps.Keys(db.running))).Draw(t, "transaction"))
			}
		}
		draw := onRunning(func(id uint64) {
			db.lastPosition++
			db.running[id] = append(db.running[id], db.lastPosition)
		})
		t.Repeat(map[string]func(*rapid.T){
			"begin": func(*rapid.T) { db.begin() },
			"draw":  draw, "draw too": draw,
			"commit":                 onRunning(func(id uint64) { db.end(id, true) }),
			"roll back":              onRunning(func(id uint64) { db.end(id, false) }),
			"roll back to savepoint": onRunning(func(id uint64) { db.running[id] = db.running[id][:len(db.running[id])/2] }),
			"read":                   func(t *rapid.T) { next(rapid.IntRange(1, 4).Draw(t, "limit"), rapid.Bool().Draw(t, "stamp")) },
			"poll": func(*rapid.T) {
				for range parkAfter + 1 {
					next(2, true)
				}
			},
			"restart": func(*rapid.T) { tracker = New(tracker.high, holes()) },
		})

		for _, id := range slices.Sorted(maps.Keys(db.running)) {
			db.end(id, true)
		}
		next(1000, true)
		next(1000, true)
		require.Empty(t, holes(), "with nothing running, every hole dies")
	})
	require.True(t, sawParked && sawReread, "the runs must reach parking")
}

func TestWithOneWriterAHoleIsDeadAtOnce(t *testing.T) {
	tracker := New(0, nil)
	require.True(t, tracker.Advance(Quiet, []int64{3, 7}, true))
	require.Len(t, tracker.Wanted(), 1)
	require.EqualValues(t, 8, tracker.Wanted()[0].Low)
}
