package check

import (
	"encoding/json"
	"fmt"
	"time"
)

// A report is what reporting's two tables should hold.
type report struct {
	summaries map[Ticket]Summary
	days      map[Day]Totals
}

func (r report) apply(e *Event) {
	var body struct {
		Subject, Priority, Assignee string
		At                          time.Time
	}
	if err := json.Unmarshal([]byte(e.Payload), &body); err != nil {
		panic(fmt.Sprintf("the ledger's event %s is unreadable, and is not marked so: %v", e.ID, err))
	}
	s := r.summaries[e.Ticket]
	s.LastEventID, s.Version, s.UpdatedAt = e.ID, e.Version, body.At.UTC()
	switch e.Type {
	case "ticket.opened.v1":
		s.Status, s.Subject, s.Priority, s.OpenedAt = "open", body.Subject, body.Priority, s.UpdatedAt
	case "ticket.assigned.v1":
		s.Assignee = body.Assignee
	case "ticket.started.v1":
		s.Status = "in_progress"
	case "ticket.resolved.v1":
		s.Status = "resolved"
	case "ticket.closed.v1":
		s.Status, s.ClosedAt = "closed", s.UpdatedAt
	case "ticket.reopened.v1":
		s.Status, s.ClosedAt = "open", time.Time{}
	}
	r.summaries[e.Ticket] = s
}

// countDays counts from the final summaries, where reporting adds and subtracts
// event by event. An opening, closing or reopening applied twice sets them apart.
func (r report) countDays() {
	add := func(tenant string, at time.Time, opened, closed int64) {
		day := Day{tenant, at.Format(time.DateOnly)}
		r.days[day] = Totals{r.days[day].Opened + opened, r.days[day].Closed + closed}
	}
	for ticket, s := range r.summaries {
		add(ticket.Tenant, s.OpenedAt, 1, 0)
		if !s.ClosedAt.IsZero() {
			add(ticket.Tenant, s.ClosedAt, 0, 1)
		}
	}
}
