//go:build unix

package faults

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
	"github.com/postrider/postrider/e2e/faults/check"
	"github.com/postrider/postrider/internal/testdb"
)

func TestPromotingASynchronousReplicaLosesNothing(t *testing.T) {
	t.Parallel()
	s := newSystem(t, nil)
	replica := s.startReplica()
	for _, statement := range []string{`ALTER SYSTEM SET synchronous_standby_names = '*'`, `SELECT pg_reload_conf()`} {
		_, err := s.store.DB().Exec(statement)
		require.NoError(t, err)
	}
	s.await("a synchronous replica", func() (any, bool) {
		return nil, number(s.store.DB(), `SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'`) == 1
	})

	stopWriters := s.startWriters(1000)
	s.awaitMore(1500)
	s.ticketsServer.Crash()
	s.promote(replica)
	s.awaitMore(1500)
	stopWriters()

	requireUpheld(t, s.judge())
	require.Zero(t, number(s.store.DB(), `SELECT count(rewound_at) FROM postrider.routes`), "a false alarm")
}

// The saved cursor is lost with the commits, so only the relay that read them can tell.
func TestPromotingAReplicaThatLostCommitsIsReported(t *testing.T) {
	t.Parallel()
	for _, successor := range []string{"the same relay leads", "the other relay leads"} {
		t.Run(successor, func(t *testing.T) {
			t.Parallel()
			s := newSystem(t, nil)
			witness, other := s.relays[0], s.relays[1]
			other.kill()
			kept := s.book.newTicket()
			s.commit(kept.several(s.random, 1))
			s.settle()
			replica := s.startReplica()
			replica.Stop()
			doomed := kept
			s.commit(doomed.several(s.random, 2))
			s.settle()

			s.ticketsServer.Crash()
			require.NoError(t, replica.Start())
			if successor == "the same relay leads" {
				s.promote(replica)
			} else {
				witness.freeze()
				s.promote(replica)
				other.revive()
				s.awaitRelayed()
				witness.thaw()
			}
			s.await("the relay to report the loss", func() (any, bool) {
				return nil, strings.Contains(witness.Output(), "the database lost commits")
			})
			status := e2e.Start(t, nil, "postrider", "status", "--db", replica.URL("postgres"))
			status.Wait()
			require.Contains(t, status.Output(), "the database had lost commits")

			// The ticket's version 2 is now written a second time, which reporting must not take for a repeat.
			rival := kept.several(s.random, 1)
			s.commit(rival)
			verdict := s.judge()
			var reason, cause string
			require.NoError(t, s.reporting.QueryRow(`SELECT reason, error FROM postrider.held WHERE id = $1`, rival[0].ID).Scan(&reason, &cause))
			require.Equal(t, "dead", reason)
			require.Contains(t, cause, "diverged")
			require.Contains(t, verdict, check.Atomic, "the checker missed the loss")
		})
	}
}

func (s *system) awaitMore(events int64) {
	goal := s.book.committed.Load() + events
	s.await("the writers", func() (any, bool) {
		committed := s.book.committed.Load()
		return committed, committed >= goal
	})
}

// startReplica starts a streaming replica of the tickets database.
func (s *system) startReplica() *testdb.Server {
	replica, err := testdb.NewServer("fsync=off")
	require.NoError(s.t, err)
	s.t.Cleanup(replica.Close)
	_, err = replica.Run("pg_basebackup", "-D", replica.Data, "-h", "127.0.0.1", "-p", strconv.Itoa(s.ticketsServer.Port), "-U", "postgres",
		"--write-recovery-conf", "--checkpoint=fast", "--no-sync")
	require.NoError(s.t, err)
	require.NoError(s.t, replica.Start())
	return replica
}

// promote points every client at the replica while it can still only read, and then promotes it.
func (s *system) promote(replica *testdb.Server) {
	for _, l := range s.ticketsLinks {
		require.NoError(s.t, l.Update(&toxiproxy.Proxy{Listen: l.Listen, Upstream: fmt.Sprint("127.0.0.1:", replica.Port), Enabled: true}))
	}
	_, err := replica.Run("pg_ctl", "promote", "-D", replica.Data)
	require.NoError(s.t, err)
	s.ticketsServer, s.store = replica, s.open(replica.URL("postgres"))
}
