package check

import (
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestImportsNothingOfTheProduct(t *testing.T) {
	output, err := exec.Command("go", "list", "-deps", "-f", "{{if and .Module .Module.Main}}{{.Name}}{{end}}").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Equal(t, []string{"check"}, strings.Fields(string(output)))
}

// sound returns a run with nothing wrong: a repeat, a rollback, a commit in
// doubt that went each way, and a stream that the broker refuses.
func sound() (Ledger, Evidence) {
	const payload = `{"at": "2026-03-01T10:00:00Z"}`
	one, at := Ticket{"acme", "1"}, time.Date(2026, 3, 1, 10, 0, 0, 0, time.UTC)
	opened, closed := Event{one, 1, "a", "ticket.opened.v1", payload}, Event{one, 2, "b", "ticket.closed.v1", payload}
	large := Event{Ticket{"acme", "2"}, 1, "c", "ticket.opened.v1", payload}
	ledger := Ledger{Unsendable: large.ID, AppliedBesideOpen: 2, Transactions: []Transaction{
		{1, Committed, []Event{opened, large}},
		{2, RolledBack, []Event{{one, 2, "rolled back", "ticket.started.v1", payload}}},
		{3, Unknown, []Event{closed}},
		{4, Unknown, []Event{{one, 3, "lost", "ticket.reopened.v1", payload}}},
	}}
	return ledger, Evidence{
		Commands: map[int64]bool{1: true, 3: true},
		Log:      []Event{opened, large, closed}, Broker: []Event{opened, closed, opened}, HeldByRelay: []Event{large}, Inbox: []string{"a", "b"},
		Summaries: map[Ticket]Summary{one: {Status: "closed", LastEventID: "b", OpenedAt: at, ClosedAt: at, UpdatedAt: at, Version: 2}},
		Days:      map[Day]Totals{{"acme", "2026-03-01"}: {1, 1}},
	}
}

func TestJudge(t *testing.T) {
	require.Empty(t, Judge(sound()))
	for name, c := range map[string]struct {
		breaks Guarantee
		spoil  func(*Ledger, *Evidence)
	}{
		"a commit is not in the log":       {Atomic, func(_ *Ledger, e *Evidence) { e.Log = e.Log[1:] }},
		"a commit has no business row":     {Atomic, func(_ *Ledger, e *Evidence) { delete(e.Commands, 1) }},
		"a rollback is in the broker":      {Atomic, func(l *Ledger, e *Evidence) { e.Broker = append(e.Broker, l.Transactions[1].Events...) }},
		"a doubt went both ways":           {Atomic, func(l *Ledger, e *Evidence) { e.Log = append(e.Log, l.Transactions[3].Events...) }},
		"the report has what was not sent": {Delivered, func(_ *Ledger, e *Evidence) { e.Broker = e.Broker[:1] }},
		"a refused event is not held":      {Delivered, func(_ *Ledger, e *Evidence) { e.HeldByRelay = nil }},
		"version 2 was stored first":       {Ordered, func(_ *Ledger, e *Evidence) { e.Broker = e.Broker[1:] }},
		"an event is not in the inbox":     {AppliedOnce, func(_ *Ledger, e *Evidence) { e.Inbox = e.Inbox[1:] }},
		"a closing was counted twice":      {AppliedOnce, func(_ *Ledger, e *Evidence) { e.Days[Day{"acme", "2026-03-01"}] = Totals{1, 2} }},
		"a summary is missing":             {AppliedOnce, func(_ *Ledger, e *Evidence) { clear(e.Summaries) }},
		"a summary is of no ticket":        {AppliedOnce, func(_ *Ledger, e *Evidence) { e.Summaries[Ticket{"acme", "9"}] = Summary{} }},
		"a summary went backwards":         {AppliedOnce, func(_ *Ledger, e *Evidence) { e.SummarySetbacks = []string{"from 2 to 1"} }},
		"a sound stream is held":           {Independent, func(_ *Ledger, e *Evidence) { e.HeldByRelay = e.Log }},
		"an open transaction held one up":  {Independent, func(l *Ledger, _ *Evidence) { l.AppliedBesideOpen-- }},
		"a repeat has other bytes":         {SameBytes, func(_ *Ledger, e *Evidence) { e.Broker[2].Payload += " " }},
		"a held event has other bytes":     {SameBytes, func(_ *Ledger, e *Evidence) { e.HeldByRelay[0].Payload = "{}" }},
		"the cursor went backwards":        {Fenced, func(_ *Ledger, e *Evidence) { e.CursorSetbacks = []string{"from 2 to 1"} }},
	} {
		t.Run(name, func(t *testing.T) {
			ledger, evidence := sound()
			c.spoil(&ledger, &evidence)
			verdict := Judge(ledger, evidence)
			require.Equal(t, []Guarantee{c.breaks}, slices.Collect(maps.Keys(verdict)), verdict.String())
		})
	}
}
