package consumer

import (
	"slices"

	"github.com/postrider/postrider/internal/held"
)

// A lane is one stream's state within a round.
type lane struct {
	key     string
	stream  bool
	ref     int64
	version int64 // the last one applied
	written int64 // what its row says
	items   int
	// erased is the version of the last tombstone before this round, and erasing
	// that of the last within it.
	erased, erasing int64
	// passed counts the first versions that it went without, as its row says and as it is now.
	passedBefore, passed int64

	// appliedIDs has the inbox's ids for versions that came again under another id.
	appliedIDs map[int64]string
	front      []held.Entry
	// taken has the items of its current version, among which a repeat would be.
	taken []*item

	blocked, moved bool
	// waitsAt is the version of its first held message once the round is over.
	waitsAt int64
	waitsOn held.Reason
}

// place finds the item's own held row, if that is first in its lane, or else a
// held message that it must wait behind. An effect that has run waits for nothing.
func (l *lane) place(it *item) (entry, ahead *held.Entry) {
	for i := range l.front {
		if e := &l.front[i]; e.Message.ID == it.ID && e.Message.Version == it.Version {
			return e, nil
		} else if !it.ran {
			break
		}
	}
	if len(l.front) > 0 && l.front[0].Message.Version <= it.Version {
		return nil, &l.front[0]
	}
	return nil, nil
}

// repeats reports whether the round has already met this very message.
func (l *lane) repeats(it *item) bool {
	if len(l.taken) > 0 && l.taken[0].Version != it.Version {
		l.taken = l.taken[:0]
	}
	if slices.ContainsFunc(l.taken, func(other *item) bool { return other.ID == it.ID }) {
		return true
	}
	l.taken = append(l.taken, it)
	return false
}

func (l *lane) block(version int64, reason held.Reason) {
	if !l.blocked {
		l.blocked, l.waitsAt, l.waitsOn = true, version, reason
	}
}

func (l *lane) noteApplied(version int64, id string) {
	if l.appliedIDs == nil {
		l.appliedIDs = map[int64]string{}
	}
	l.appliedIDs[version] = id
}

// unopened reports whether nothing of the stream has been applied. A skip or a
// discard moves its version, but does not open it.
func (l *lane) unopened() bool { return l.version == l.passed }

// pass moves a lane past versions that it will never apply.
func (l *lane) pass(version int64) {
	if l.unopened() {
		l.passed = max(l.passed, version)
	}
	l.version = max(l.version, version)
}

// jumpTo is pass for a lane that was waiting for those versions.
func (l *lane) jumpTo(version int64) {
	l.pass(version)
	l.moved, l.waitsAt, l.waitsOn = true, 0, ""
}
