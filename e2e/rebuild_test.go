package e2e_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/e2e"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/tickets"
)

var rebuildEvents = flag.Int("rebuild-events", 20_000, "the length of the history that is rebuilt")

// appendOldTickets adds closed tickets of five events each, for the tenant "old".
func appendOldTickets(t *testing.T, store *outbox.Store, events int) {
	for first := 1; first <= events/5; first += 1000 {
		tx, err := store.DB().BeginTx(t.Context(), nil)
		require.NoError(t, err)
		for n := first; n < first+1000 && n <= events/5; n++ {
			id, at := tickets.ID(n), time.Date(2025, 1, 1+n%365, 9, 0, 0, n, time.UTC)
			_, err := store.Append(t.Context(), tx, outbox.Stream{Tenant: "old", Type: tickets.StreamType, ID: strconv.Itoa(n)}, outbox.NewStream,
				tickets.Opened{TicketID: id, Requester: "requester", Subject: fmt.Sprint("Subject ", n), Priority: "low", At: at},
				tickets.Assigned{TicketID: id, Assignee: "agent", At: at}, tickets.Started{TicketID: id, At: at},
				tickets.Resolved{TicketID: id, At: at}, tickets.Closed{TicketID: id, At: at.Add(30 * time.Hour)})
			require.NoError(t, err)
		}
		require.NoError(t, tx.Commit())
	}
}

// digestOfOldTickets covers every column of both tables, with none of the rebuild's code.
func digestOfOldTickets(t *testing.T, store *outbox.Store) string {
	digest := sha256.New()
	for _, table := range []string{"ticket_summaries", "ticket_days"} {
		func() {
			rows, err := store.DB().QueryContext(t.Context(), `SELECT * FROM `+table+` WHERE tenant = 'old' ORDER BY 2`)
			require.NoError(t, err)
			defer rows.Close()
			columns, err := rows.Columns()
			require.NoError(t, err)
			values := make([]any, len(columns))
			for i := range values {
				values[i] = new(any)
			}
			for rows.Next() {
				require.NoError(t, rows.Scan(values...))
				require.NoError(t, json.NewEncoder(digest).Encode(values))
			}
			require.NoError(t, rows.Err())
		}()
	}
	return fmt.Sprintf("%x", digest.Sum(nil))
}

func TestARebuildSurvivesAKillAndCutsOverUnderLiveWrites(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		ticketsDB, reportingDB := newURL(), newURL()
		appendOldTickets(t, testdb.Open(t, ticketsDB), *rebuildEvents)
		reports := testdb.Open(t, reportingDB)
		desk := e2e.Helpdesk{Tickets: e2e.StartService(t, "helpdesk", "tickets", "--db", ticketsDB)}
		desk.Reporting = e2e.StartService(t, "helpdesk", "reporting", "--db", reportingDB, "--outbox", ticketsDB)
		client := desk.Client("acme")
		postrider := func(wantStatus int, args ...string) string {
			process := e2e.Start(t, nil, append([]string{"postrider", "--db", reportingDB}, args...)...)
			for process.Running() { // the command gives up by itself if the rebuild stops moving
				time.Sleep(10 * time.Millisecond)
			}
			require.Equal(t, wantStatus, process.Wait())
			return process.Output()
		}
		for applied := 0; applied < *rebuildEvents; {
			before := applied
			desk.Reporting.WaitUntil("the history to be consumed", func() bool {
				require.NoError(t, reports.DB().QueryRow(`SELECT 5 * coalesce(sum(closed), 0) FROM ticket_days`).Scan(&applied))
				return applied > before
			})
		}
		want := digestOfOldTickets(t, reports)
		_, err := reports.DB().Exec(`UPDATE ticket_summaries SET status = 'open' WHERE ticket_id = '7'`)
		require.NoError(t, err)
		require.NotEqual(t, want, digestOfOldTickets(t, reports))
		stopWriting := testdb.Background(t, func(ctx context.Context) (err error) {
			for ctx.Err() == nil && err == nil {
				err = client.Drive(context.WithoutCancel(ctx), 4)
			}
			return err
		})

		require.Regexp(t, `ticket_summaries +old/7 +different +status +open +closed`, postrider(3, "reconcile", "reporting"))

		postrider(0, "rebuild", "start", "reporting", "--detach")
		var rebuild consumer.Rebuild
		desk.Reporting.WaitUntil("the rebuild to be under way", func() bool {
			rebuild, err = consumer.LatestRebuild(t.Context(), reports, "reporting")
			return err == nil && rebuild.Done > 0 && rebuild.Done >= rebuild.Total/4
		})
		desk.Reporting.Kill()
		t.Logf("killed while %s, at %d of %d events", rebuild.State, rebuild.Done, rebuild.Total)
		desk.Reporting.Restart()
		require.Contains(t, postrider(3, "rebuild", "show", "reporting"), "found 1 differing row.")
		require.Contains(t, postrider(0, "rebuild", "accept", "reporting"), "Cut over")
		rebuild, err = consumer.LatestRebuild(t.Context(), reports, "reporting")
		require.NoError(t, err)
		t.Logf("folded %d events; the cutover held up the consumer for %s", rebuild.Done, rebuild.PausedFor)

		require.Contains(t, postrider(0, "reconcile", "reporting"), "found 0 differing rows.")
		stopWriting()
		require.Positive(t, client.Check(t))
		require.Equal(t, want, digestOfOldTickets(t, reports))
		require.Contains(t, postrider(0, "actions"), "accept-rebuild")
		postrider(4, "rebuild", "cancel", "reporting")
	})
}
