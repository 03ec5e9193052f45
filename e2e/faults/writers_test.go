//go:build unix

package faults

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
	"uuid"

	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/postrider/postrider/e2e/faults/check"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

// A ticket is what a writer knows of one.
type ticket struct {
	check.Ticket
	version  int64
	last     string // its last event's verb
	closedAt string
}

var verbsAfter = map[string][]string{
	"": {"opened"}, "opened": {"assigned"}, "assigned": {"assigned", "started", "started"}, "started": {"resolved"},
	"resolved": {"closed", "closed", "reopened"}, "closed": {"reopened"}, "reopened": {"assigned", "started"},
}

// next returns a legal next event. Its time is random, because time must not
// decide order, and no JSON encoder would write its payload that way.
func (t *ticket) next(random *rand.Rand) check.Event {
	verbs := verbsAfter[t.last]
	t.last, t.version = verbs[random.IntN(len(verbs))], t.version+1
	at := time.Date(2026, 3, 1, 0, 0, random.IntN(30*24*3600), 0, time.UTC).Format(time.RFC3339)
	var fields string
	switch t.last {
	case "opened":
		fields = fmt.Sprintf(`, "subject":"Büro <\u00e9%d>", "requester":"r", "priority":"high"`, random.Uint32())
	case "assigned":
		fields = fmt.Sprintf(`, "assignee":"agent-%d"`, random.Uint32())
	case "closed":
		t.closedAt = at
	case "reopened":
		if t.closedAt != "" {
			fields, t.closedAt = fmt.Sprintf(`, "was_closed_at":%q`, t.closedAt), ""
		}
	}
	return check.Event{Ticket: t.Ticket, Version: t.version, ID: uuid.NewV7().String(), Type: "ticket." + t.last + ".v1",
		Payload: fmt.Sprintf("{ \"ticket_id\":%q,\t\"at\" : %q%s}\r\n", t.ID, at, fields)}
}

func (t *ticket) several(random *rand.Rand, n int) (events []check.Event) {
	for range n {
		events = append(events, t.next(random))
	}
	return events
}

// A book is the ledger that all writers keep.
type book struct {
	mu sync.Mutex
	check.Ledger
	ids       atomic.Int64
	committed atomic.Int64 // events
}

func (b *book) newTicket() ticket {
	id := b.ids.Add(1)
	return ticket{Ticket: check.Ticket{Tenant: []string{"acme", "globex"}[id%2], ID: strconv.FormatInt(id, 10)}}
}

// transact appends the events of each ticket beside a business row. It commits
// if decide, which may take its time, returns true.
func (b *book) transact(ctx context.Context, store *outbox.Store, decide func() bool, tickets ...[]check.Event) (check.Outcome, error) {
	entry := check.Transaction{ID: b.ids.Add(1)}
	for _, events := range tickets {
		entry.Events = append(entry.Events, events...)
	}
	tx, err := store.DB().BeginTx(ctx, nil)
	if err != nil {
		return check.RolledBack, err
	}
	defer tx.Rollback()
	if err = write(ctx, store, tx, entry.ID, tickets); err == nil && decide() {
		entry.Outcome = check.Unknown
		if err = tx.Commit(); err == nil {
			entry.Outcome = check.Committed
			b.committed.Add(int64(len(entry.Events)))
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.Transactions = append(b.Transactions, entry)
	return entry.Outcome, err
}

func write(ctx context.Context, store *outbox.Store, tx *sql.Tx, id int64, tickets [][]check.Event) error {
	for _, events := range tickets {
		raws := make([]outbox.Event, len(events))
		for i, e := range events {
			raws[i] = outbox.Raw{ID: e.ID, Type: e.Type, Payload: []byte(e.Payload)}
		}
		stream := outbox.Stream{Tenant: events[0].Ticket.Tenant, Type: "ticket", ID: events[0].Ticket.ID}
		if _, err := store.Append(ctx, tx, stream, events[0].Version-1, raws...); err != nil {
			return err
		}
	}
	_, err := tx.ExecContext(ctx, `INSERT INTO commands VALUES ($1)`, id)
	return err
}

// commit writes events that meet no fault, after calling meanwhile in the open transaction.
func (s *system) commit(events []check.Event, meanwhile ...func()) {
	s.t.Helper()
	_, err := s.book.transact(s.t.Context(), s.store, func() bool {
		for _, do := range meanwhile {
			do()
		}
		return true
	}, events)
	require.NoError(s.t, err)
}

// fresh returns the first n events of a new ticket.
func (s *system) fresh(n int) []check.Event {
	t := s.book.newTicket()
	return t.several(s.random, n)
}

// startWriters starts eight writers, who hand a few dozen live tickets to one another.
func (s *system) startWriters(eventsPerSecond float64) (stop func()) {
	pace, live := rate.NewLimiter(rate.Limit(eventsPerSecond), 100), make(chan ticket, 1000)
	var stores []*outbox.Store
	for _, l := range s.writerLinks {
		stores = append(stores, s.open(l.url))
	}
	seed := s.random.Uint64()
	return testdb.Background(s.t, func(ctx context.Context) error {
		var writers sync.WaitGroup
		problems := make([]error, 8)
		for i := range problems {
			w := writer{&s.book, stores[i%len(stores)], rand.New(rand.NewPCG(seed, uint64(i))), pace, live}
			writers.Go(func() {
				for ctx.Err() == nil && problems[i] == nil {
					if s.writersWait.Load() {
						time.Sleep(20 * time.Millisecond)
						continue
					}
					problems[i] = w.writeOnce(ctx)
				}
			})
		}
		writers.Wait()
		return errors.Join(problems...)
	})
}

type writer struct {
	book   *book
	store  *outbox.Store
	random *rand.Rand
	pace   *rate.Limiter
	live   chan ticket
}

// writeOnce runs several commands on several tickets in one transaction. Its
// only error is a conflict, which means that the log contradicts the ledger.
func (w writer) writeOnce(ctx context.Context) error {
	var before, after []ticket
	var events [][]check.Event
	count := 0
	for range 1 + w.random.IntN(5) {
		var t ticket
		select {
		case t = <-w.live:
		default:
			t = w.book.newTicket()
		}
		n := 1 + w.random.IntN(16)
		before, events = append(before, t), append(events, t.several(w.random, n))
		after, count = append(after, t), count+n
	}
	if w.pace.WaitN(ctx, count) != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	outcome, err := w.book.transact(ctx, w.store, w.dawdle, events...)
	if _, conflict := errors.AsType[*outbox.ConflictError](err); conflict {
		return err
	}
	// After a commit in doubt nobody knows the tickets' versions, so they are left.
	for _, t := range map[check.Outcome][]ticket{check.Committed: after, check.RolledBack: before}[outcome] {
		if t.version < 20 && w.random.IntN(8) > 0 { // a relay needs a round trip for each version
			w.live <- t
		}
	}
	if err != nil {
		time.Sleep(20 * time.Millisecond)
	}
	return nil
}

// dawdle leaves holes in the log: some transactions commit late, and some never.
func (w writer) dawdle() (commit bool) {
	switch n := w.random.IntN(500); {
	case n == 0:
		time.Sleep(between(w.random, time.Second, 3*time.Second))
	case n < 15:
		time.Sleep(between(w.random, 0, 300*time.Millisecond))
	}
	return w.random.IntN(25) > 0
}

func between(random *rand.Rand, low, high time.Duration) time.Duration {
	return low + time.Duration(random.Int64N(int64(high-low)))
}
