package reporting_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/tickets"
)

func TestMain(m *testing.M) {
	time.Local = time.FixedZone("UTC-8", -8*60*60) // so that no test passes by being in UTC
	testdb.Main(m)
}

const wholeLife = "assign start resolve close reopen start resolve close"

// A desk is a tickets service, from which every message in these tests is captured.
type desk struct {
	t       *testing.T
	store   *outbox.Store
	tickets *tickets.Repository
	// Each command happens one step after the last.
	now  time.Time
	step time.Duration
	// states has a ticket's row as of each message id.
	states map[string]tickets.State
}

func newDesk(t *testing.T, databaseURL string) *desk {
	store := testdb.Open(t, databaseURL)
	d := &desk{t: t, store: store, tickets: tickets.NewRepository(store), now: time.Date(2026, 3, 1, 9, 0, 0, 0, time.UTC), step: 5 * time.Hour,
		states: map[string]tickets.State{}}
	require.NoError(t, d.tickets.Migrate(t.Context()))
	return d
}

func (d *desk) tick() time.Time {
	d.now = d.now.Add(d.step)
	return d.now
}

// ticket opens a ticket, runs the named commands on it, and returns the messages.
func (d *desk) ticket(tenant, history string) []outbox.Message {
	var id tickets.ID
	messages := d.capture(func() (tickets.State, error) {
		priority := []tickets.Priority{tickets.High, tickets.Low}[len(d.states)%2]
		ticket, err := tickets.Open(tenant, "requester-1", "A confidential subject of "+tenant, priority, d.tick())
		require.NoError(d.t, err)
		err = d.tickets.Add(d.t.Context(), ticket)
		id = ticket.State().ID
		return ticket.State(), err
	})
	return append(messages, d.commands(tenant, id, history)...)
}

func (d *desk) commands(tenant string, id tickets.ID, history string) (messages []outbox.Message) {
	commands := map[string]func(*tickets.Ticket, time.Time) error{
		"assign":   func(t *tickets.Ticket, now time.Time) error { return t.Assign("agent-1", now) },
		"reassign": func(t *tickets.Ticket, now time.Time) error { return t.Assign("agent-2", now) },
		"start":    (*tickets.Ticket).Start, "resolve": (*tickets.Ticket).Resolve,
		"close": (*tickets.Ticket).Close, "reopen": (*tickets.Ticket).Reopen,
	}
	for name := range strings.FieldsSeq(history) {
		messages = append(messages, d.capture(func() (tickets.State, error) {
			return d.tickets.Update(d.t.Context(), tenant, id, func(t *tickets.Ticket) error { return commands[name](t, d.tick()) })
		})...)
	}
	return messages
}

func (d *desk) capture(command func() (tickets.State, error)) []outbox.Message {
	var state tickets.State
	messages := contracttest.Capture(d.t, d.store, func() (err error) {
		state, err = command()
		return err
	})
	d.states[messages[len(messages)-1].ID] = state
	return messages
}

// A rig is a desk, and a reporting service on another database of the same kind.
type rig struct {
	*desk
	*reporting.Reports
	newURL    func() string
	url       string
	reporting *outbox.Store
	admin     *admin.Admin
	log       *lockedBuffer
}

func eachRig(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Parallel()
	testdb.EachURL(t, func(t *testing.T, newURL func() string) { test(t, newRig(t, newURL)) })
}

func newRig(t *testing.T, newURL func() string) *rig {
	r := &rig{desk: newDesk(t, newURL()), newURL: newURL, url: newURL(), log: &lockedBuffer{}}
	r.reporting = testdb.Open(t, r.url)
	r.Reports = r.process(nil)
	var err error
	r.admin, err = admin.New(admin.Database{Store: r.reporting})
	require.NoError(t, err)
	t.Cleanup(func() { require.NotContains(t, r.log.String(), "confidential") })
	return r
}

func (r *rig) config() consumer.Config {
	config := reporting.Config()
	config.Logger = slog.New(slog.NewTextHandler(r.log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	config.MinBackoff, config.MaxBackoff, config.GapGrace = time.Millisecond, 10*time.Millisecond, time.Millisecond
	return config
}

// process returns another instance of the service, with a pool of its own.
func (r *rig) process(change func(*consumer.Config)) *reporting.Reports {
	config := r.config()
	if change != nil {
		change(&config)
	}
	reports, err := reporting.New(testdb.Open(r.t, r.url), config)
	require.NoError(r.t, err)
	require.NoError(r.t, reports.Migrate(r.t.Context()))
	return reports
}

func (r *rig) run(reports *reporting.Reports, sources ...outbox.Source) (stop func()) {
	return testdb.Background(r.t, func(ctx context.Context) error { return reports.Run(ctx, sources...) })
}

// deliver sends each message as a batch of its own.
func (r *rig) deliver(messages ...outbox.Message) {
	r.t.Helper()
	for _, m := range messages {
		contracttest.Deliver(r.t, r.Reports, m)
	}
}

func (r *rig) exec(statement string) {
	r.t.Helper()
	_, err := r.reporting.DB().ExecContext(r.t.Context(), statement)
	require.NoError(r.t, err)
}

func (r *rig) await(m outbox.Message) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), 2*time.Minute)
	defer cancel()
	require.NoError(r.t, r.WaitFor(ctx, m.Stream, m.Version))
}

// requireReport requires that both tables show exactly the tickets of these
// messages, each as its own row was when the message was appended.
func (r *rig) requireReport(lasts ...outbox.Message) {
	r.t.Helper()
	for _, tenant := range []string{"acme", "globex"} {
		var summaries []reporting.Summary
		var days []reporting.Day
		day := func(at time.Time) *reporting.Day {
			date := at.Format(time.DateOnly)
			if !slices.ContainsFunc(days, func(d reporting.Day) bool { return d.Date == date }) {
				days = append(days, reporting.Day{Tenant: tenant, Date: date})
			}
			return &days[slices.IndexFunc(days, func(d reporting.Day) bool { return d.Date == date })]
		}
		for _, m := range lasts {
			if s := r.states[m.ID]; m.Stream.Tenant == tenant {
				summaries = append(summaries, reporting.Summary{Tenant: tenant, TicketID: s.ID.String(), Subject: s.Subject, Priority: string(s.Priority),
					Status: string(s.Status), Assignee: s.Assignee, OpenedAt: s.OpenedAt, ClosedAt: s.ClosedAt, UpdatedAt: s.UpdatedAt,
					LastEventID: m.ID, Version: s.Version})
				if day(s.OpenedAt).Opened++; s.ClosedAt != nil {
					day(*s.ClosedAt).Closed++
				}
			}
		}
		page, err := r.Tickets(r.t.Context(), tenant, reporting.Filter{Limit: reporting.MaxPageSize})
		require.NoError(r.t, err)
		require.ElementsMatch(r.t, summaries, page.Tickets)
		totals, err := r.Days(r.t.Context(), tenant, "", "")
		require.NoError(r.t, err)
		require.ElementsMatch(r.t, days, totals)
	}
}

// requireSettled is requireReport, with nothing held and no gap.
func (r *rig) requireSettled(lasts ...outbox.Message) {
	r.t.Helper()
	r.requireReport(lasts...)
	require.Empty(r.t, r.held())
	require.Empty(r.t, r.gaps())
}

// held describes each held message as "TICKET.VERSION REASON".
func (r *rig) held() []string {
	r.t.Helper()
	var list []string
	for _, h := range r.heldWhere(admin.Filter{}) {
		list = append(list, fmt.Sprintf("%s.%d %s", h.Stream[strings.LastIndex(h.Stream, "/")+1:], h.Version, h.Reason))
	}
	slices.Sort(list)
	return list
}

func (r *rig) heldWhere(filter admin.Filter) []admin.Held {
	r.t.Helper()
	list, _, err := r.admin.Held(r.t.Context(), filter, admin.Page{})
	require.NoError(r.t, err)
	return list
}

func (r *rig) gaps() []admin.Gap {
	r.t.Helper()
	gaps, _, err := r.admin.Gaps(r.t.Context(), admin.GapFilter{}, admin.Page{})
	require.NoError(r.t, err)
	return gaps
}

func last(messages []outbox.Message) outbox.Message { return messages[len(messages)-1] }

type lockedBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
