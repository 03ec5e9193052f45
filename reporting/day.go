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
}

// tally adds to the day on which when falls, unless that is nil. Tickets reach a
// day in any order, which a sum does not mind.
func tally[E outbox.Event](when func(E) *time.Time, opened, closed int64) consumer.Handler {
	key := func(m outbox.Message, event E) Day {
		return Day{Tenant: m.Stream.Tenant, Date: cmp.Or(when(event), &m.OccurredAt).UTC().Format(time.DateOnly)}
	}
	return consumer.ProjectShared(days, key, func(day *Day, _ outbox.Message, event E) error {
		if when(event) != nil {
			day.Opened, day.Closed = day.Opened+opened, day.Closed+closed
		}
		if day.Opened == 0 && day.Closed == 0 {
			return consumer.ErrDeleteRow
		}
		return nil
	})
}
