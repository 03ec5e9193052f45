package e2e_test

import (
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/e2e"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func execute(t *testing.T, store *outbox.Store, postgres, sqlite string) {
	t.Helper()
	db := sqldb.Of(store)
	_, err := store.DB().ExecContext(t.Context(), db.Rewrite(db.Pick(postgres, sqlite)))
	require.NoError(t, err)
}

func count(t *testing.T, store *outbox.Store, from string) (n int) {
	t.Helper()
	require.NoError(t, store.DB().QueryRowContext(t.Context(), sqldb.Of(store).Rewrite("SELECT count(*) FROM "+from)).Scan(&n))
	return n
}

// Each process has a tickets service to itself, so all four must write, and the
// only row that they share is the day's.
func TestFourProcessesAddToOneDaysTotal(t *testing.T) {
	const each = 27
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		reportingDB := newURL()
		var clients []e2e.Client
		for shard := range 4 {
			ticketsDB := newURL()
			clients = append(clients, e2e.Helpdesk{
				Tickets:   e2e.StartService(t, "helpdesk", "tickets", "--db", ticketsDB),
				Reporting: e2e.StartService(t, "helpdesk", "reporting", "--db", reportingDB, "--outbox", ticketsDB),
			}.Client("acme"))
			execute(t, testdb.Open(t, ticketsDB), fmt.Sprintf(`ALTER TABLE tickets ALTER id RESTART WITH %d001`, shard),
				fmt.Sprintf(`INSERT INTO sqlite_sequence VALUES ('tickets', %d000)`, shard))
		}
		// A slow write leaves the others time to read the total that it is about to replace.
		execute(t, testdb.Open(t, reportingDB), `
			CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(0.01); RETURN NEW; END $$;
			CREATE TRIGGER dawdle BEFORE INSERT ON ticket_days FOR EACH ROW EXECUTE FUNCTION dawdle()`,
			`CREATE TRIGGER dawdle BEFORE INSERT ON ticket_days BEGIN SELECT length(randomblob(1000000)); END`)

		var traffic errgroup.Group
		for _, client := range clients {
			traffic.Go(func() error { return client.Drive(t.Context(), each) })
		}
		require.NoError(t, traffic.Wait())

		tickets := map[string]e2e.Ticket{}
		for _, client := range clients {
			maps.Copy(tickets, client.List(t, "/tickets"))
		}
		require.Len(t, tickets, 4*each)
		clients[0].CheckReport(t, tickets)
	})
}

func TestAProcessKilledBetweenTheSummaryAndTheInboxLeavesNeither(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		ticketsDB, reportingDB := newURL(), newURL()
		desk := e2e.Helpdesk{
			Tickets:   e2e.StartService(t, "helpdesk", "tickets", "--db", ticketsDB),
			Reporting: e2e.StartService(t, "helpdesk", "reporting", "--db", reportingDB, "--outbox", ticketsDB),
		}
		client, store := desk.Client("acme"), testdb.Open(t, reportingDB)
		stalled, release := stallBetweenWrites(t, store, strings.TrimPrefix(reportingDB, "sqlite:"))
		require.NoError(t, client.Drive(t.Context(), 3))
		desk.Reporting.WaitUntil("the stall", stalled)
		desk.Reporting.Kill()
		release()

		for _, table := range []string{"ticket_summaries", "ticket_days", "postrider.inbox", "postrider.applied", "postrider.held"} {
			require.Zero(t, count(t, store, table), table)
		}
		desk.Reporting.Restart()
		require.Equal(t, 3, client.Check(t))
		require.Equal(t, count(t, testdb.Open(t, ticketsDB), "postrider.messages"), count(t, store, "postrider.inbox"))
	})
}

// stallBetweenWrites stops a transaction that has written summaries as it is
// about to write the inbox.
func stallBetweenWrites(t *testing.T, store *outbox.Store, sqlitePath string) (stalled func() bool, release func()) {
	// On SQLite the trigger spills ballast into the write-ahead log, where the test can see it, and then never ends.
	execute(t, store, `
		CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			IF EXISTS (SELECT FROM ticket_summaries) THEN PERFORM pg_advisory_xact_lock(7); END IF;
			RETURN NEW;
		END $$;
		CREATE TRIGGER stall BEFORE INSERT ON postrider.inbox FOR EACH ROW EXECUTE FUNCTION stall()`, `
		CREATE TABLE ballast (bytes BLOB);
		CREATE VIEW endless AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n;
		CREATE TRIGGER stall BEFORE INSERT ON postrider.inbox WHEN EXISTS (SELECT 1 FROM ticket_summaries) BEGIN
			INSERT INTO ballast VALUES (randomblob(32 << 20));
			SELECT count(*) FROM endless;
		END`)
	drop := func() { execute(t, store, `DROP FUNCTION stall CASCADE`, `DROP TRIGGER stall`) }
	if store.Dialect() == outbox.SQLite {
		return func() bool {
			log, err := os.Stat(sqlitePath + "-wal")
			return err == nil && log.Size() > 16<<20
		}, drop
	}
	holder, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = holder.Exec(`SELECT pg_advisory_xact_lock(7)`)
	require.NoError(t, err)
	stalled = func() bool {
		return count(t, store, `pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory' AND query LIKE '%inbox%'`) > 0
	}
	return stalled, func() {
		require.NoError(t, holder.Rollback())
		drop()
	}
}
