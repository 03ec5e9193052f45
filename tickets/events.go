package tickets

import "time"

// StreamType is the type of every ticket's stream, and so its topic.
const StreamType = "ticket"

// The events are this service's public contract. An id is a string on the wire,
// because not every consumer's numbers can hold 64 bits.
type (
	// Opened begins a ticket's stream.
	Opened struct {
		TicketID  ID        `json:"ticket_id,string"`
		Requester string    `json:"requester"`
		Subject   string    `json:"subject"`
		Priority  Priority  `json:"priority"`
		At        time.Time `json:"at"`
	}
	// Assigned gives a ticket to an agent.
	Assigned struct {
		TicketID ID        `json:"ticket_id,string"`
		Assignee string    `json:"assignee"`
		At       time.Time `json:"at"`
	}
	// Started says that work has begun.
	Started struct {
		TicketID ID        `json:"ticket_id,string"`
		At       time.Time `json:"at"`
	}
	// Resolved says that the work is done.
	Resolved struct {
		TicketID ID        `json:"ticket_id,string"`
		At       time.Time `json:"at"`
	}
	// Closed ends a ticket, unless it is reopened.
	Closed struct {
		TicketID ID        `json:"ticket_id,string"`
		At       time.Time `json:"at"`
	}
	// Reopened undoes a resolution or a closing.
	Reopened struct {
		TicketID ID `json:"ticket_id,string"`
		// WasClosedAt is absent if the ticket was only resolved.
		WasClosedAt *time.Time `json:"was_closed_at,omitempty"`
		At          time.Time  `json:"at"`
	}
	// Baseline takes the place of Opened for a ticket that is older than the
	// outbox. It is always the first event of its stream.
	Baseline struct {
		TicketID  ID         `json:"ticket_id,string"`
		Requester string     `json:"requester"`
		Subject   string     `json:"subject"`
		Priority  Priority   `json:"priority"`
		Status    Status     `json:"status"`
		Assignee  string     `json:"assignee"`
		OpenedAt  time.Time  `json:"opened_at"`
		ClosedAt  *time.Time `json:"closed_at,omitempty"`
		UpdatedAt time.Time  `json:"updated_at"`
	}
)

// EventType returns the event's name on the wire.
func (Opened) EventType() string { return "ticket.opened.v1" }

// EventType returns the event's name on the wire.
func (Assigned) EventType() string { return "ticket.assigned.v1" }

// EventType returns the event's name on the wire.
func (Started) EventType() string { return "ticket.started.v1" }

// EventType returns the event's name on the wire.
func (Resolved) EventType() string { return "ticket.resolved.v1" }

// EventType returns the event's name on the wire.
func (Closed) EventType() string { return "ticket.closed.v1" }

// EventType returns the event's name on the wire.
func (Reopened) EventType() string { return "ticket.reopened.v1" }

// EventType returns the event's name on the wire.
func (Baseline) EventType() string { return "ticket.baseline.v1" }

// IsBaseline marks the event as one that carries its stream's whole state.
func (Baseline) IsBaseline() bool { return true }
