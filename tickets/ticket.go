package tickets

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/postrider/postrider/outbox"
)

// ID identifies a ticket. The database assigns it.
type ID int64

func (id ID) String() string { return strconv.FormatInt(int64(id), 10) }

// Status is where a ticket is in its life.
type Status string

// The statuses.
const (
	StatusOpen       Status = "open"
	StatusInProgress Status = "in_progress"
	StatusResolved   Status = "resolved"
	StatusClosed     Status = "closed"
)

// Priority is how soon a ticket needs an answer.
type Priority string

// The priorities.
const (
	Low    Priority = "low"
	Normal Priority = "normal"
	High   Priority = "high"
	Urgent Priority = "urgent"
)

// MaxTextBytes bounds a tenant, requester, subject or assignee.
const MaxTextBytes = 255

// The ways in which a command is refused.
var (
	ErrInvalid    = errors.New("invalid input")
	ErrTransition = errors.New("illegal transition")
)

// State is a copy of what a ticket knows.
type State struct {
	ID        ID         `json:"ticket_id,string"`
	Tenant    string     `json:"tenant"`
	Requester string     `json:"requester"`
	Subject   string     `json:"subject"`
	Priority  Priority   `json:"priority"`
	Status    Status     `json:"status"`
	Assignee  string     `json:"assignee"`
	OpenedAt  time.Time  `json:"opened_at"`
	ClosedAt  *time.Time `json:"closed_at"`
	UpdatedAt time.Time  `json:"updated_at"`
	// Version counts the ticket's stored events.
	Version int64 `json:"version"`
}

// Stream returns the stream of the ticket's events.
func (s State) Stream() outbox.Stream {
	return outbox.Stream{Tenant: s.Tenant, Type: StreamType, ID: s.ID.String()}
}

// A Ticket is one request for help. A refused command changes nothing.
type Ticket struct {
	state  State
	events outbox.Recorder[ID]
}

// Open returns a new ticket, which has no id until [Repository.Add] stores it.
func Open(tenant, requester, subject string, priority Priority, now time.Time) (*Ticket, error) {
	err := errors.Join(checkText("tenant", tenant), checkText("requester", requester), checkText("subject", subject))
	if !slices.Contains([]Priority{Low, Normal, High, Urgent}, priority) {
		err = errors.Join(err, fmt.Errorf("%w: priority must be low, normal, high or urgent", ErrInvalid))
	}
	if err != nil {
		return nil, err
	}
	t := &Ticket{state: State{Tenant: tenant, Requester: requester, Subject: subject, Priority: priority}}
	at := t.become(StatusOpen, now)
	t.state.OpenedAt = at
	t.events.RaiseWithID(func(id ID) outbox.Event {
		return Opened{TicketID: id, Requester: requester, Subject: subject, Priority: priority, At: at}
	})
	return t, nil
}

// State returns the ticket as it is now.
func (t *Ticket) State() State { return t.state }

// Assign gives an unresolved ticket to an agent. If it is already theirs,
// nothing happens.
func (t *Ticket) Assign(assignee string, now time.Time) error {
	if err := checkText("assignee", assignee); err != nil {
		return err
	}
	if err := t.allow("assign", StatusOpen, StatusInProgress); err != nil || assignee == t.state.Assignee {
		return err
	}
	at := t.become(t.state.Status, now)
	t.state.Assignee = assignee
	t.events.RaiseWithID(func(id ID) outbox.Event { return Assigned{TicketID: id, Assignee: assignee, At: at} })
	return nil
}

// Start begins work on an open ticket that has an assignee.
func (t *Ticket) Start(now time.Time) error {
	if err := t.allow("start", StatusOpen); err != nil {
		return err
	}
	if t.state.Assignee == "" {
		return fmt.Errorf("%w: cannot start a ticket that has no assignee", ErrTransition)
	}
	at := t.become(StatusInProgress, now)
	t.events.RaiseWithID(func(id ID) outbox.Event { return Started{TicketID: id, At: at} })
	return nil
}

// Resolve ends the work on a ticket that is in progress.
func (t *Ticket) Resolve(now time.Time) error {
	if err := t.allow("resolve", StatusInProgress); err != nil {
		return err
	}
	at := t.become(StatusResolved, now)
	t.events.RaiseWithID(func(id ID) outbox.Event { return Resolved{TicketID: id, At: at} })
	return nil
}

// Close closes a resolved ticket.
func (t *Ticket) Close(now time.Time) error {
	if err := t.allow("close", StatusResolved); err != nil {
		return err
	}
	at := t.become(StatusClosed, now)
	t.state.ClosedAt = new(at)
	t.events.RaiseWithID(func(id ID) outbox.Event { return Closed{TicketID: id, At: at} })
	return nil
}

// Reopen opens a resolved or closed ticket again. It keeps its assignee.
func (t *Ticket) Reopen(now time.Time) error {
	if err := t.allow("reopen", StatusResolved, StatusClosed); err != nil {
		return err
	}
	at, wasClosedAt := t.become(StatusOpen, now), t.state.ClosedAt
	t.state.ClosedAt = nil
	t.events.RaiseWithID(func(id ID) outbox.Event { return Reopened{TicketID: id, WasClosedAt: wasClosedAt, At: at} })
	return nil
}

func (t *Ticket) allow(command string, from ...Status) error {
	if !slices.Contains(from, t.state.Status) {
		return fmt.Errorf("%w: cannot %s a ticket that is %s", ErrTransition, command, t.state.Status)
	}
	return nil
}

// become returns the time of the change. PostgreSQL would round nanoseconds, so
// they are cut here, and the row and the event agree.
func (t *Ticket) become(status Status, now time.Time) time.Time {
	t.state.Status, t.state.UpdatedAt = status, now.UTC().Truncate(time.Microsecond)
	return t.state.UpdatedAt
}

func checkText(field, text string) error {
	switch {
	case len(text) > MaxTextBytes:
		return fmt.Errorf("%w: %s has %d bytes, over the limit of %d", ErrInvalid, field, len(text), MaxTextBytes)
	case strings.TrimSpace(text) == "":
		return fmt.Errorf("%w: %s is empty", ErrInvalid, field)
	case !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl):
		return fmt.Errorf("%w: %s must be one line of UTF-8 with no control characters", ErrInvalid, field)
	}
	return nil
}
