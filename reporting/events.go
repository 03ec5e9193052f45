package reporting

import "time"

// StreamType is the type of the tickets' streams, and so their topic.
const StreamType = "ticket"

// A field is required unless its tag says otherwise, and a field whose name ends
// in _id refuses a placeholder such as "0". Fields not listed here are ignored.
type (
	opened struct {
		TicketID string    `json:"ticket_id"`
		Subject  string    `json:"subject"`
		Priority string    `json:"priority" postrider:"oneof=low|normal|high|urgent"`
		At       time.Time `json:"at"`
	}
	assigned struct {
		Assignee string    `json:"assignee"`
		At       time.Time `json:"at"`
	}
	started struct {
		At time.Time `json:"at"`
	}
	resolved struct {
		At time.Time `json:"at"`
	}
	closed struct {
		At time.Time `json:"at"`
	}
	reopened struct {
		WasClosedAt *time.Time `json:"was_closed_at" postrider:"optional"`
		At          time.Time  `json:"at"`
	}
	// A baseline stands in for the history of a ticket that is older than the outbox.
	baseline struct {
		TicketID  string     `json:"ticket_id"`
		Subject   string     `json:"subject"`
		Priority  string     `json:"priority" postrider:"oneof=low|normal|high|urgent"`
		Status    string     `json:"status" postrider:"oneof=open|in_progress|resolved|closed"`
		Assignee  string     `json:"assignee"`
		OpenedAt  time.Time  `json:"opened_at"`
		ClosedAt  *time.Time `json:"closed_at" postrider:"optional"`
		UpdatedAt time.Time  `json:"updated_at"`
	}
)

func (opened) EventType() string   { return "ticket.opened.v1" }
func (assigned) EventType() string { return "ticket.assigned.v1" }
func (started) EventType() string  { return "ticket.started.v1" }
func (resolved) EventType() string { return "ticket.resolved.v1" }
func (closed) EventType() string   { return "ticket.closed.v1" }
func (reopened) EventType() string { return "ticket.reopened.v1" }
func (baseline) EventType() string { return "ticket.baseline.v1" }
