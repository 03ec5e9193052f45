package e2e_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/aggregate"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/tickets"
	"github.com/postrider/postrider/transport/sqltopic"
)

var oldTickets = flag.Int("backfill-tickets", 3000, "how many tickets the backfill test starts with")

// oneDatabase is both sides of the help desk, in this process.
type oneDatabase struct {
	*testing.T
	store   *outbox.Store
	tickets *tickets.Repository
	reports *reporting.Reports
}

func newOneDatabase(t *testing.T, url string) oneDatabase {
	d := oneDatabase{T: t, store: testdb.Open(t, url)}
	d.tickets = tickets.NewRepository(d.store)
	config := reporting.Config()
	config.Archive, config.Logger = d.store, slog.New(slog.DiscardHandler)
	var err error
	d.reports, err = reporting.New(d.store, config)
	require.NoError(t, err)
	require.NoError(t, errors.Join(d.tickets.Migrate(t.Context()), d.reports.Migrate(t.Context())))
	return d
}

func (d oneDatabase) relay(name string, sink outbox.Sink) *relay.Relay {
	r, err := relay.New(d.store, relay.Config{Logger: slog.New(slog.DiscardHandler)}, relay.Route{Name: name, Sink: sink})
	require.NoError(d, err)
	return r
}

func (d oneDatabase) count(query string) (n int) {
	d.Helper()
	require.NoError(d, d.store.DB().QueryRow(sqldb.Of(d.store).Rewrite(`SELECT count(*) FROM `+query)).Scan(&n))
	return n
}

func (d oneDatabase) open(ctx context.Context, subject string) (tickets.State, error) {
	ticket, err := tickets.Open("acme", "requester-1", subject, "low", time.Now())
	if err == nil {
		err = d.tickets.Add(ctx, ticket)
	}
	if err != nil {
		return tickets.State{}, err
	}
	return ticket.State(), nil
}

func (d oneDatabase) assign(ctx context.Context, id tickets.ID, assignee string) error {
	_, err := d.tickets.Update(ctx, "acme", id, func(t *tickets.Ticket) error { return t.Assign(assignee, time.Now()) })
	return err
}

func TestABackfillUnderLiveCommandsGivesATrueReport(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		d := newOneDatabase(t, newURL())
		_, err := d.store.DB().Exec(fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %d)
			INSERT INTO tickets (tenant, requester, subject, priority, status, opened_at, updated_at)
			SELECT 'acme', 'requester-1', 'Old ticket ' || i, 'low', 'open', '2020-01-02 03:04:05+00:00', '2020-01-02 03:04:05+00:00' FROM n`, *oldTickets))
		require.NoError(t, err)
		stopRelay := testdb.Background(t, d.relay("reporting", d.reports).Run)

		// Half of the commands aim at the rows that the backfill is working on.
		var reached, commands, conflicts atomic.Int64
		var stops []func()
		for worker := range uint64(3) {
			stops = append(stops, testdb.Background(t, func(running context.Context) (err error) {
				random := rand.New(rand.NewPCG(worker, 0))
				for ; running.Err() == nil && err == nil; time.Sleep(5 * time.Millisecond) {
					id, n := 1+random.Int64N(int64(*oldTickets)), commands.Add(1)
					if n%2 == 0 {
						id = min(reached.Load()+1+random.Int64N(2000), int64(*oldTickets))
					}
					if n%10 == 0 {
						_, err = d.open(t.Context(), "New ticket")
					} else if err = d.assign(t.Context(), tickets.ID(id), fmt.Sprint("agent-", n)); errors.As(err, new(*outbox.ConflictError)) {
						err = nil
						conflicts.Add(1)
					}
				}
				return err
			}))
		}
		testdb.WaitFor(t, "the commands to start", func() bool { return commands.Load() > 10 })

		started := time.Now()
		interrupted, interrupt := context.WithCancel(t.Context())
		defer interrupt()
		config := archive.BackfillConfig{RowsPerSecond: 1e6, Progress: func(p archive.BackfillProgress) {
			if reached.Store(p.Rows); p.Rows > int64(*oldTickets/3) {
				interrupt()
			}
		}}
		_, err = d.tickets.Backfill(interrupted, config)
		require.ErrorIs(t, err, context.Canceled)
		done, err := d.tickets.Backfill(t.Context(), config)
		require.NoError(t, err)
		for _, stop := range append(stops, stopRelay) {
			stop()
		}
		t.Logf("%d baselines in %s, beside %d commands, of which %d conflicted", done.Appended, time.Since(started), commands.Load(), conflicts.Load())
		require.NoError(t, d.relay("reporting", d.reports).Drain(t.Context()))

		require.Positive(t, done.Appended)
		require.Equal(t, *oldTickets, d.count(`postrider.messages WHERE type = 'ticket.baseline.v1'`))
		require.Zero(t, d.count(`postrider.held`))
		all := d.count(`tickets`)
		require.Equal(t, all, d.count(`ticket_summaries`))
		require.Equal(t, all, d.count(`tickets t JOIN ticket_summaries s ON s.tenant = t.tenant AND s.ticket_id = CAST(t.id AS text)
			WHERE (s.version, s.subject, s.status, s.assignee) = (t.version, t.subject, t.status, t.assignee)`))
	})
}

// everyByte returns a dump of a PostgreSQL database, or all of SQLite's files.
func everyByte(t *testing.T, url string) string {
	path, isSQLite := strings.CutPrefix(url, "sqlite:")
	if !isSQLite {
		program, err := testdb.Program("pg_dump")
		if err != nil {
			testdb.Missing(t, err.Error())
		}
		dump, err := exec.Command(program, url).Output()
		require.NoError(t, err)
		return string(dump)
	}
	names, err := filepath.Glob(path + "*")
	require.NoError(t, err)
	var all []byte
	for _, name := range names {
		if !strings.HasSuffix(name, "-shm") { // only an index, and closing it would drop this process's locks
			data, err := os.ReadFile(name)
			require.NoError(t, err)
			all = append(all, data...)
		}
	}
	return string(all)
}

func mentions(dump, text string) bool {
	return strings.Contains(dump, text) || strings.Contains(dump, fmt.Sprintf("%x", text))
}

func TestAnErasedSubjectLeavesNoTrace(t *testing.T) {
	const erased, kept = "My test results are attached", "The printer is on fire"
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		url := newURL()
		d := newOneDatabase(t, url)
		var target tickets.State
		for i := range 60 { // enough to split pages around it
			subject := kept
			if i == 20 {
				subject = erased
			}
			state, err := d.open(t.Context(), subject)
			require.NoError(t, errors.Join(err, d.assign(t.Context(), state.ID, "agent-1")))
			if i == 20 {
				target = state
			}
		}
		// Spread it to a report row, a snapshot, a held message and that one's error text.
		require.NoError(t, d.relay("reporting", d.reports).Drain(t.Context()))
		subjects, err := aggregate.New(d.store, aggregate.Config[string]{StreamType: "ticket",
			Folds: []aggregate.Fold[string]{aggregate.On(func(s *string, e tickets.Opened) { *s = e.Subject })}})
		require.NoError(t, err)
		require.NoError(t, subjects.Snapshot(t.Context(), "acme", target.ID.String()))
		_ = d.relay("picky", outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
			results := make([]error, len(batch))
			for i, m := range batch {
				if strings.Contains(string(m.Payload), erased) {
					results[i] = outbox.Permanent(fmt.Errorf("refused: %s", m.Payload))
				}
			}
			return results
		})).Drain(t.Context())
		require.Equal(t, 1, d.count(`postrider.held WHERE error LIKE '%`+erased+`%'`))
		if d.store.Dialect() == outbox.Postgres { // and to a SQL topic
			topics, err := sqltopic.NewSink(url)
			require.NoError(t, err)
			require.NoError(t, errors.Join(d.relay("topics", topics).Drain(t.Context()), topics.Close()))
		}
		var export strings.Builder
		_, err = archive.Export(t.Context(), d.store, &export, archive.ExportConfig{})
		require.NoError(t, err)
		before := testdb.ReadAll(t, d.store)
		require.True(t, mentions(everyByte(t, url), erased))

		_, err = d.tickets.Erase(t.Context(), "acme", target.ID)
		require.NoError(t, err)
		require.NoError(t, d.relay("reporting", d.reports).Drain(t.Context()))
		require.Equal(t, 59, d.count(`ticket_summaries`))

		// Neither an old export nor a broker's old copies bring it back.
		_, err = archive.Import(t.Context(), d.store, strings.NewReader(export.String()), archive.ImportConfig{Relay: true})
		require.NoError(t, errors.Join(err, errors.Join(d.reports.Publish(t.Context(), before)...)))
		require.Equal(t, 59, d.count(`ticket_summaries`))

		require.NoError(t, d.store.Close())
		dump := everyByte(t, url)
		require.True(t, mentions(dump, kept))
		require.False(t, mentions(dump, erased))
	})
}
