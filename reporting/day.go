package reporting

import (
	"cmp"
	"time"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

// A Day counts a tenant's tickets by when they were opened and closed. Reopening
// a ticket takes its closing back, so the days always agree with the summaries.
type Day struct {
	Tenant string `db:"tenant" json:"tenant" postrider:"key"`
	// Date is in UTC, as in "2026-03-01".
	Date   string `db:"date" json:"date" postrider:"key"`
	Opened int64  `db:"opened" json:"opened"`
	Closed int64  `db:"closed" json:"closed"`
}

var days = consumer.SharedTable[Day]("ticket_days")

var dayHandlers = []consumer.Handler{
	tally(func(e opened) *time.Time { return &e.At }, 1, 0),
	tally(func(e closed) *time.Time { return &e.At }, 0, 1),
	tally(func(e reopened) *time.Time { return e.WasClosedAt }, 0, -1),
	// A baseline is always its ticket's first event, so nothing in it has been counted.
	tally(func(e baseline) *time.Time { return &e.OpenedAt }, 1, 0),
	tally(func(e baseline) *time.Time { return e.ClosedAt }, 0, 1),
	// An erased ticket is no longer counted.
	untally(func(s Summary) *time.Time { return &s.OpenedAt }, 1, 0),
	untally(func(s Summary) *time.Time { return s.ClosedAt }, 0, 1),
}

// tally adds to the day on which when falls, unless that is nil. Tickets reach a
// day in any order, which a sum does not mind.
func tally[E outbox.Event](when func(E) *time.Time, opened, closed int64) consumer.Handler {
	key := func(m outbox.Message, event E) Day {
		return Day{Tenant: m.Stream.Tenant, Date: cmp.Or(when(event), &m.OccurredAt).UTC().Format(time.DateOnly)}
	}
	return days.ProjectShared(key, func(day *Day, _ outbox.Message, event E) error {
		return day.add(when(event), opened, closed)
	})
}

// untally takes back what tally has added for a ticket, going by its last summary.
func untally(when func(Summary) *time.Time, opened, closed int64) consumer.Handler {
	key := func(s Summary) Day {
		return Day{Tenant: s.Tenant, Date: cmp.Or(when(s), &s.OpenedAt).UTC().Format(time.DateOnly)}
	}
	return days.Retract(summaries, key, func(day *Day, s Summary) error { return day.add(when(s), -opened, -closed) })
}

func (d *Day) add(at *time.Time, opened, closed int64) error {
	if at != nil && !at.IsZero() {
		d.Opened, d.Closed = d.Opened+opened, d.Closed+closed
	}
	if d.Opened == 0 && d.Closed == 0 {
		return consumer.ErrDeleteRow
	}
	return nil
}
