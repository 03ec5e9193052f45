package check

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A Guarantee is one of the promises that [Judge] holds the system to.
type Guarantee string

// The six guarantees, and the fence that the second and third rely on.
const (
	Atomic      Guarantee = "1, stored if and only if committed"
	Delivered   Guarantee = "2, delivered or visibly held"
	Ordered     Guarantee = "3, accepted in version order"
	AppliedOnce Guarantee = "4, applied once and in order"
	Independent Guarantee = "5, nothing holds up another stream"
	SameBytes   Guarantee = "6, the same bytes"
	Fenced      Guarantee = "a deposed leader writes nothing"
)

// A Verdict lists the breaches of each guarantee. It is empty if all held.
type Verdict map[Guarantee][]string

// String gives the first few breaches of each guarantee.
func (v Verdict) String() string {
	var text strings.Builder
	for _, g := range slices.Sorted(maps.Keys(v)) {
		fmt.Fprintf(&text, "guarantee %s: %d breaches\n\t%s\n", g, len(v[g]), strings.Join(v[g][:min(len(v[g]), 3)], "\n\t"))
	}
	return text.String()
}

func (v Verdict) add(g Guarantee, format string, args ...any) {
	v[g] = append(v[g], fmt.Sprintf(format, args...))
}

func (e Event) String() string {
	return fmt.Sprintf("%s/%s v%d (%s)", e.Ticket.Tenant, e.Ticket.ID, e.Version, e.ID)
}

// A trail is a committed event and where it was found.
type trail struct {
	*Event
	logged, stored, heldByRelay, heldByReporting, applied int
}

type trial struct {
	Verdict
	byID    map[string]*trail
	streams map[Ticket][]*trail // in version order
}

// Judge compares the evidence with the ledger.
func Judge(ledger Ledger, e Evidence) Verdict {
	t := trial{Verdict{}, map[string]*trail{}, map[Ticket][]*trail{}}
	t.admit(ledger.Transactions, e.Commands)
	t.trace("the log", e.Log, func(found *trail) { found.logged++ })
	t.trace("the relay's held messages", e.HeldByRelay, func(found *trail) { found.heldByRelay++ })
	t.trace("reporting's held messages", e.HeldByReporting, func(found *trail) { found.heldByReporting++ })
	t.trace("the broker", e.Broker, func(found *trail) {
		stream := t.streams[found.Ticket]
		if i := slices.Index(stream, found); found.stored == 0 && i > 0 && stream[i-1].stored == 0 {
			t.add(Ordered, "the broker stored %s before the version below it", found)
		}
		found.stored++
	})
	for _, id := range e.Inbox {
		if found := t.byID[id]; found != nil {
			found.applied++
		} else {
			t.add(Atomic, "the inbox has %s, which was not committed", id)
		}
	}

	want := report{map[Ticket]Summary{}, map[Day]Totals{}}
	for _, stream := range t.streams {
		t.follow(stream, ledger, want)
	}
	want.countDays()
	compare(t.Verdict, want.summaries, e.Summaries)
	compare(t.Verdict, want.days, e.Days)

	if waited := len(e.Inbox) - ledger.Since - ledger.AppliedBesideOpen; waited > 0 {
		t.add(Independent, "%d events waited for another's open transaction", waited)
	}
	for _, setback := range e.SummarySetbacks {
		t.add(AppliedOnce, "a summary went %s", setback)
	}
	for _, setback := range e.CursorSetbacks {
		t.add(Fenced, "the saved cursor went %s", setback)
	}
	return t.Verdict
}

// admit decides what was committed. Where the writer could not tell, its business row does.
func (t trial) admit(transactions []Transaction, commands map[int64]bool) {
	for _, tx := range transactions {
		committed := tx.Outcome == Committed || tx.Outcome == Unknown && commands[tx.ID]
		if committed != commands[tx.ID] {
			t.add(Atomic, "transaction %d: its writer saw committed=%t, and its business row says otherwise", tx.ID, committed)
		}
		for i := 0; committed && i < len(tx.Events); i++ {
			found := &trail{Event: &tx.Events[i]}
			t.byID[found.ID], t.streams[found.Ticket] = found, append(t.streams[found.Ticket], found)
		}
	}
	for _, stream := range t.streams {
		slices.SortFunc(stream, func(a, b *trail) int { return cmp.Compare(a.Version, b.Version) })
	}
}

// trace requires that all in a place was committed, and is as it was written.
func (t trial) trace(place string, events []Event, note func(*trail)) {
	for _, e := range events {
		found := t.byID[e.ID]
		if found == nil {
			t.add(Atomic, "%s is in %s, and was not committed", e, place)
			continue
		}
		if e != *found.Event {
			t.add(SameBytes, "%s was written as %s %.200q, and is in %s as %s %s %.200q", found, found.Type, found.Payload, place, e, e.Type, e.Payload)
		}
		note(found)
	}
}

// follow requires that each event of a stream got as far as it could, and adds it to the report.
func (t trial) follow(stream []*trail, ledger Ledger, want report) {
	sendable, readable := true, true
	for _, e := range stream {
		sendable = sendable && e.ID != ledger.Unsendable
		readable = readable && sendable && e.ID != ledger.Unreadable
		if e.logged != 1 {
			t.add(Atomic, "%s was committed, and is in the log %d times", e, e.logged)
		}
		switch {
		case e.stored+e.heldByRelay == 0:
			t.add(Delivered, "%s is neither in the broker nor held", e)
		case sendable && e.heldByRelay > 0:
			t.add(Independent, "%s is held by the relay, though nothing is wrong with its stream", e)
		}
		switch {
		case readable && e.applied != 1:
			t.add(AppliedOnce, "%s is in the inbox %d times, and held %d times", e, e.applied, e.heldByReporting)
		case readable && e.heldByReporting > 0:
			t.add(AppliedOnce, "%s is applied, and also held", e)
		case !readable && e.applied > 0:
			t.add(AppliedOnce, "%s was applied, though its stream is stuck", e)
		case !readable && sendable && e.heldByReporting == 0:
			t.add(Delivered, "%s is neither applied nor held by reporting", e)
		}
		if readable {
			want.apply(e.Event)
		}
	}
}

func compare[K, V comparable](v Verdict, want, got map[K]V) {
	for key, row := range want {
		if got[key] != row {
			v.add(AppliedOnce, "the report has %+v for %v, and should have %+v", got[key], key, row)
		}
	}
	for key, row := range got {
		if _, wanted := want[key]; !wanted {
			v.add(AppliedOnce, "the report has %+v for %v, and should have no row", row, key)
		}
	}
}
