package reporting

import (
	"time"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

// A Summary is one ticket as of its last applied event.
type Summary struct {
	Tenant      string     `db:"tenant" json:"tenant" postrider:"tenant"`
	TicketID    string     `db:"ticket_id" json:"ticket_id" postrider:"stream"`
	Subject     string     `db:"subject" json:"subject"`
	Priority    string     `db:"priority" json:"priority"`
	Status      string     `db:"status" json:"status"`
	Assignee    string     `db:"assignee" json:"assignee"`
	OpenedAt    time.Time  `db:"opened_at" json:"opened_at"`
	ClosedAt    *time.Time `db:"closed_at" json:"closed_at"`
	UpdatedAt   time.Time  `db:"updated_at" json:"updated_at"`
	LastEventID string     `db:"last_event_id" json:"last_event_id"`
	Version     int64      `db:"version" json:"version"`
}

var summaries = consumer.StreamTable[Summary]("ticket_summaries", StreamType).
	OpensWith(opened{}.EventType(), baseline{}.EventType()).
	WithIndex("tenant", "opened_at", "ticket_id").
	WithIndex("tenant", "status", "opened_at", "ticket_id").
	WithIndex("tenant", "priority", "opened_at", "ticket_id").
	WithIndex("tenant", "assignee", "opened_at", "ticket_id")

var summaryHandlers = []consumer.Handler{
	summarize(func(s *Summary, e opened) {
		s.Status, s.Subject, s.Priority, s.OpenedAt, s.UpdatedAt = "open", e.Subject, e.Priority, e.At, e.At
	}),
	summarize(func(s *Summary, e assigned) { s.Assignee, s.UpdatedAt = e.Assignee, e.At }),
	summarize(func(s *Summary, e started) { s.Status, s.UpdatedAt = "in_progress", e.At }),
	summarize(func(s *Summary, e resolved) { s.Status, s.UpdatedAt = "resolved", e.At }),
	summarize(func(s *Summary, e closed) { s.Status, s.ClosedAt, s.UpdatedAt = "closed", &e.At, e.At }),
	summarize(func(s *Summary, e reopened) { s.Status, s.ClosedAt, s.UpdatedAt = "open", nil, e.At }),
	summarize(func(s *Summary, e baseline) {
		s.Status, s.Subject, s.Priority, s.Assignee = e.Status, e.Subject, e.Priority, e.Assignee
		s.OpenedAt, s.ClosedAt, s.UpdatedAt = e.OpenedAt, e.ClosedAt, e.UpdatedAt
	}),
}

func summarize[E outbox.Event](fold func(*Summary, E)) consumer.Handler {
	return summaries.Project(func(s *Summary, m outbox.Message, event E) error {
		fold(s, event)
		s.LastEventID, s.Version = m.ID, m.Version
		return nil
	})
}
