//go:build unix

package faults

import (
	"cmp"
	"context"
	"database/sql"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
	"github.com/postrider/postrider/e2e/faults/check"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

// patience is how long the system may make no progress. It is far above any healthy run.
const patience = 2 * time.Minute

// A system is the help desk with two of each process. Each process has links of
// its own, and the test itself goes round them.
type system struct {
	t      *testing.T
	random *rand.Rand
	book   book
	// writersWait keeps the writers from beginning transactions.
	writersWait atomic.Bool

	ticketsServer, reportingServer *testdb.Server
	broker                         *member
	relays, reporters              []*member
	// links has all of them, ticketsLinks those to the tickets database, and writerLinks the writers'.
	links, ticketsLinks, writerLinks []*link

	store     *outbox.Store
	reporting *sql.DB
	js        jetstream.JetStream
	group     jetstream.ConsumerConfig // reporting's durable consumer
}

// A member is a process that should be running, unless it is down on purpose.
type member struct {
	*e2e.Process
	name string
	down bool
}

func (m *member) kill()   { m.down = true; m.Kill() }
func (m *member) revive() { m.down = false; m.Start() }
func (m *member) stop()   { m.down = true; m.Signal(syscall.SIGTERM); m.Wait() }
func (m *member) thaw()   { m.signal(syscall.SIGCONT) }
func (m *member) freeze() { m.signal(syscall.SIGSTOP) }

func (m *member) signal(signal syscall.Signal) {
	if m.Running() {
		m.Signal(signal)
	}
}

// newSystem starts everything. programs may name a mutant to run in a program's place.
func newSystem(t *testing.T, programs map[string]string) *system {
	t.Logf("-seed %d", *seed)
	// The operating system never crashes here, so no commit depends on fsync. A short log makes recovery quick.
	settings := []string{"fsync=off", "full_page_writes=off", "max_wal_size=64MB", "min_wal_size=32MB"}
	s := &system{t: t, random: rand.New(rand.NewPCG(*seed, 0)),
		ticketsServer: testdb.OwnServer(t, settings...), reportingServer: testdb.OwnServer(t, settings...)}
	ticketsURL, reportingURL := s.ticketsServer.URL("postgres"), s.reportingServer.URL("postgres")
	s.store, s.reporting = testdb.Open(t, ticketsURL), s.open(reportingURL).DB()
	_, err := s.store.DB().Exec(`CREATE TABLE commands (id bigint PRIMARY KEY)`)
	require.NoError(t, err)
	brokerURL := s.startBroker()

	through := func(client, server, url string) *link {
		l := newLink(t, client+" to "+server, url)
		if s.links = append(s.links, l); url == ticketsURL {
			s.ticketsLinks = append(s.ticketsLinks, l)
		}
		return l
	}
	start := func(name, program string, args ...string) *member {
		return &member{name: name, Process: e2e.Start(t, nil, append([]string{cmp.Or(programs[program], program)}, args...)...)}
	}
	for _, n := range []string{"1", "2"} {
		writers, relay, reporter := "writers "+n, "relay "+n, "reporting "+n
		s.writerLinks = append(s.writerLinks, through(writers, "PostgreSQL", ticketsURL))
		s.relays = append(s.relays, start(relay, "postrider", "relay", "--lease", lease.String(), "--max-backoff", "500ms",
			"--db", through(relay, "PostgreSQL", ticketsURL).url, "--to", through(relay, "the broker", brokerURL).url))
		// With no archive, no repair can make up for what a relay loses.
		s.reporters = append(s.reporters, start(reporter, "helpdesk", "reporting", "--listen", "127.0.0.1:0", "--tokens", "acme="+e2e.Tokens["acme"],
			"--db", through(reporter, "PostgreSQL", reportingURL).url, "--from", through(reporter, "the broker", brokerURL).url))
	}
	s.await("reporting to subscribe", func() (any, bool) {
		for info := range s.stream().ListConsumers(t.Context()).Info() {
			s.group = info.Config
		}
		return nil, s.group.Durable != ""
	})
	s.group.AckWait = 2 * time.Second // a dead member's messages come back sooner
	s.createGroup()
	s.await("the route", func() (any, bool) { return nil, number(s.store.DB(), `SELECT epoch FROM postrider.routes`) > 0 })
	require.NoError(t, check.Watch(t.Context(), s.store.DB(), s.reporting))
	return s
}

func (s *system) members() []*member {
	return slices.Concat([]*member{s.broker}, s.relays, s.reporters)
}

func (s *system) open(url string) *outbox.Store {
	store, err := connect.Open(url, outbox.Config{})
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = store.Close() })
	return store
}

// number returns a query's one number, or -1 if the database does not answer.
func number(db *sql.DB, query string) (n int) {
	if db.QueryRow(query).Scan(&n) != nil {
		return -1
	}
	return n
}

// supervise restarts reporting if it could not reach its database on starting.
// No process may end by itself in any other way.
func (s *system) supervise() {
	for _, m := range s.members() {
		if !m.down && !m.Running() {
			output := strings.TrimSpace(m.Output())
			require.Contains(s.t, output[strings.LastIndexByte(output, '\n')+1:], "the reporting database:", "%s ended by itself, with status %d", m.name, m.Wait())
			m.Start()
		}
	}
}

// await polls until done, for as long as the state keeps changing.
func (s *system) await(what string, poll func() (state any, done bool)) {
	s.t.Helper()
	var last any
	for changed := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		s.supervise()
		state, done := poll()
		if done {
			return
		}
		if state != last {
			last, changed = state, time.Now()
		}
		require.Less(s.t, time.Since(changed), patience, "waiting for %s, stuck at %v", what, state)
	}
}

// awaitRelayed commits one more event. A cursor that is saved past it is past all that was committed before.
func (s *system) awaitRelayed() {
	s.t.Helper()
	s.commit(s.fresh(1))
	s.await("the relay to catch up", func() (any, bool) {
		left := number(s.store.DB(), `SELECT (SELECT max(position) FROM postrider.messages) - position + (`+retriesDue+`) FROM postrider.routes`)
		return left, left == 0
	})
}

const retriesDue = `SELECT count(*) FROM postrider.held WHERE next_try IS NOT NULL`

// settle waits until every part says that it has nothing left to do. Whether
// that is true is for the checker to find.
func (s *system) settle() {
	s.t.Helper()
	s.awaitRelayed()
	s.await("reporting to catch up", func() (any, bool) {
		left := [2]int{s.unacknowledged(), number(s.reporting, retriesDue)}
		return left, left == [2]int{}
	})
}

// judge lets the system come to rest beside an open transaction, commits that, and calls the checker.
func (s *system) judge() check.Verdict {
	late := s.fresh(3)
	s.commit(late, func() {
		s.settle()
		s.book.AppliedBesideOpen = number(s.reporting, `SELECT count(*) FROM postrider.inbox`)
	})
	s.settle()
	s.book.Since = len(late) + 1 // settle commits one

	ctx, cancel := context.WithTimeout(s.t.Context(), 5*patience)
	defer cancel()
	evidence, err := check.Gather(ctx, s.store.DB(), s.reporting, s.stream())
	require.NoError(s.t, err)
	outcomes, doubtsCommitted := map[check.Outcome]int{}, 0
	for _, tx := range s.book.Transactions {
		if outcomes[tx.Outcome]++; tx.Outcome == check.Unknown && evidence.Commands[tx.ID] {
			doubtsCommitted++
		}
	}
	s.t.Logf("transactions: %d committed, %d rolled back, %d in doubt (of which %d had committed); leaders: %d",
		outcomes[check.Committed], outcomes[check.RolledBack], outcomes[check.Unknown], doubtsCommitted, number(s.store.DB(), `SELECT epoch FROM postrider.routes`))
	s.t.Logf("events: %d in the log, %d in the broker with repeats, %d applied, %d held; tickets: %d", len(evidence.Log), len(evidence.Broker),
		len(evidence.Inbox), len(evidence.HeldByRelay)+len(evidence.HeldByReporting), len(evidence.Summaries))
	return check.Judge(s.book.Ledger, evidence)
}

func requireUpheld(t *testing.T, verdict check.Verdict) {
	t.Helper()
	if len(verdict) > 0 {
		t.Fatal(verdict)
	}
}
