// Package check holds Postrider's six guarantees against what writers saw
// committed. It imports nothing of Postrider's: it reads the databases and the
// broker with their own clients, and works out the report for itself.
package check

import "time"

// A Ticket names a stream.
type Ticket struct{ Tenant, ID string }

// An Event is a message, wherever it was seen.
type Event struct {
	Ticket   Ticket
	Version  int64
	ID, Type string
	Payload  string
}

// An Outcome is how a transaction ended, as its writer saw it.
type Outcome int

// The outcomes. Unknown is a commit whose answer was lost.
const (
	RolledBack Outcome = iota
	Committed
	Unknown
)

// A Transaction appended events, and inserted its ID into the table "commands".
type Transaction struct {
	ID      int64
	Outcome Outcome
	Events  []Event
}

// A Ledger is the writers' side of the story.
type Ledger struct {
	Transactions []Transaction
	// Unsendable is the id of an event that the broker refuses, and Unreadable of
	// one that reporting refuses. Their streams alone may be stuck.
	Unsendable, Unreadable string
	// AppliedBesideOpen is the size of the inbox once all had come to rest beside
	// an open transaction, which then committed. Since counts the events from then on.
	AppliedBesideOpen, Since int
}

// Evidence is what the system holds once it has come to rest.
type Evidence struct {
	Commands map[int64]bool
	// Log is in position order, and Broker in the order of storing, with repeats.
	Log, Broker                  []Event
	HeldByRelay, HeldByReporting []Event
	Inbox                        []string
	Summaries                    map[Ticket]Summary
	Days                         map[Day]Totals
	// What the triggers of [Watch] caught.
	CursorSetbacks, SummarySetbacks []string
}

// A Summary is a ticket's row in the report. Its times are in UTC, and zero for NULL.
type Summary struct {
	Subject, Priority, Status, Assignee, LastEventID string
	OpenedAt, ClosedAt, UpdatedAt                    time.Time
	Version                                          int64
}

// A Day names a row of daily totals.
type Day struct{ Tenant, Date string }

// Totals are the tickets opened and closed on a day.
type Totals struct{ Opened, Closed int64 }
