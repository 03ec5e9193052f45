package consumer

import (
	"github.com/postrider/postrider/internal/held"
)

// gate decides what becomes of one item. Items come in version order within a
// lane. It does no I/O: the round writes its decisions.
func (r *round) gate(it *item) {
	l := r.lanes[it.laneKey]
	if it.opens && l.unopened() {
		l.jumpTo(it.Version - 1)
	}
	if l.repeats(it) {
		r.counts.Duplicates++
		return
	}
	entry, ahead := l.place(it)
	gated := l.stream && !r.config.Ungated
	old := gated && it.Version <= l.version
	discarded := entry != nil && entry.Discard != "" && !it.ran
	_, known := r.byType[it.Type]

	switch {
	// It has been dealt with.
	case entry != nil && !it.stored:
		r.counts.Duplicates++ // the held copy stands, with its timer and attempts
		l.block(it.Version, held.Behind)
	case entry != nil && it.isOutdated(entry):
		l.block(it.Version, held.Behind)
	case r.inInbox[it.ID]:
		r.counts.Duplicates++
		r.dropEntry(l, entry)
	case l.hasErased(it), r.tenantHasErased(it), old && l.appliedIDs[it.Version] == "":
		r.counts.Stale++
		r.dropEntry(l, entry)
	case entry != nil && !entry.Ready && !it.ran:
		l.block(it.Version, held.Behind)

	// It is not its turn.
	case old && discarded:
		r.discard(l, it, entry)
	case old:
		r.hold(l, it, entry, r.holdFailed(errDiverged, 0))
	case ahead != nil:
		l.block(ahead.Message.Version, held.Behind)
		fallthrough
	case l.blocked && !it.ran:
		if !it.stored {
			r.hold(l, it, nil, held.Hold{Reason: held.Behind, Delay: held.Never})
		}
	case gated && it.Version > l.version+1 && !it.Erased:
		r.wait(l, it, entry, held.Gap)

	// It is next.
	case discarded:
		r.discard(l, it, entry)
	case r.effects && it.Defect == "" && r.passesOver(it.Message),
		it.ran && entry != nil && entry.Message.Erased: // while it ran, so its error must not be kept
		r.counts.Ignored++
		r.advance(l, it, entry)
	case !known && !it.Erased && it.Defect == "":
		r.wait(l, it, entry, held.Unhandled)
	case gated && l.unopened() && !r.canOpen(it.Message):
		r.wait(l, it, entry, held.NoBaseline)
	case it.failure != nil:
		r.hold(l, it, entry, r.holdFailed(it.failure, attemptsOf(entry)))
	case len(it.calls) == 0 && !it.Erased:
		r.counts.Ignored++
		r.skipped[it.Type] = true
		r.advance(l, it, entry)
	case r.effects && !it.ran:
		r.queueEffect(l, it, entry)
	default:
		r.counts.Applied++
		r.applying = append(r.applying, it)
		r.advance(l, it, entry)
	}
}

func attemptsOf(entry *held.Entry) int {
	if entry == nil {
		return 0
	}
	return entry.Attempts
}

func (r *round) advance(l *lane, it *item, entry *held.Entry) {
	if l.items > 1 {
		l.noteApplied(it.Version, it.ID)
	}
	l.version, l.moved = max(l.version, it.Version), true
	r.recorded = append(r.recorded, it)
	r.dropEntry(l, entry)
}

func (r *round) discard(l *lane, it *item, entry *held.Entry) {
	r.counts.Discarded++
	r.discards = append(r.discards, entry.Discarded())
	l.pass(it.Version)
	r.advance(l, it, entry)
}

func (r *round) dropEntry(l *lane, entry *held.Entry) {
	if entry == nil {
		return
	}
	r.released, l.moved = append(r.released, entry.Seq), true
	if entry == &l.front[0] {
		l.front = l.front[1:]
	}
}

// wait holds an item for something that no timer brings.
func (r *round) wait(l *lane, it *item, entry *held.Entry, reason held.Reason) {
	r.hold(l, it, entry, held.Hold{Reason: reason, Attempts: attemptsOf(entry), Delay: held.Never})
}

func (r *round) hold(l *lane, it *item, entry *held.Entry, hold held.Hold) {
	hold.Message = it.Message
	if entry != nil {
		hold.Discard = entry.Discard
	} else if !it.stored {
		r.counts.Held++
	}
	if hold.Reason == held.Dead {
		r.counts.Dead++
	}
	r.holds = append(r.holds, hold)
	l.block(it.Version, hold.Reason)
}
