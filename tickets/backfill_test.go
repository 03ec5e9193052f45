package tickets_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/tickets"
)

func insertOldTicket(t *testing.T, store *outbox.Store) (id tickets.ID) {
	t.Helper()
	require.NoError(t, store.DB().QueryRow(`INSERT INTO tickets (tenant, requester, subject, priority, status, opened_at, updated_at)
		VALUES ('acme', 'requester-1', 'From before the outbox', 'low', 'open', '2020-01-02 03:04:05+00:00', '2020-01-02 03:04:05+00:00') RETURNING id`).Scan(&id))
	return id
}

func assign(t *tickets.Ticket) error { return t.Assign("agent-1", morning) }

func TestEachOldTicketGetsOneBaselineAsItsFirstEvent(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := migrated(t, store)
		touched, untouched := insertOldTicket(t, store), insertOldTicket(t, store)
		added(t, repository, "")
		insertOldTicket(t, store)
		update := func(id tickets.ID) []outbox.Message {
			return contracttest.Capture(t, store, func() error {
				_, err := repository.Update(t.Context(), "acme", id, assign)
				return err
			})
		}
		early := update(touched)
		contracttest.Expect(t, early, "ticket.baseline.v1", "ticket.assigned.v1")
		require.True(t, early[0].Baseline)
		require.Contains(t, string(early[0].Payload), `"assignee":""`)

		ctx, stop := context.WithCancel(t.Context())
		_, err := repository.Backfill(ctx, archive.BackfillConfig{BatchSize: 2, Progress: func(archive.BackfillProgress) { stop() }})
		require.ErrorIs(t, err, context.Canceled)
		done, err := repository.Backfill(t.Context(), archive.BackfillConfig{})
		require.NoError(t, err)
		require.Equal(t, archive.BackfillProgress{LastKey: "4", Rows: 4, Appended: 2}, done)
		done, err = repository.Backfill(t.Context(), archive.BackfillConfig{Name: "again"})
		require.NoError(t, err)
		require.Zero(t, done.Appended)

		late := update(untouched)
		contracttest.Expect(t, late, "ticket.assigned.v1")
		require.EqualValues(t, 2, late[0].Version)
	})
}

func TestACommandThatTheBackfillOvertakesStillSucceeds(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	repository := migrated(t, store)
	_, err := repository.Update(t.Context(), "acme", insertOldTicket(t, store), func(ticket *tickets.Ticket) error {
		_, err := repository.Backfill(t.Context(), archive.BackfillConfig{})
		require.NoError(t, err)
		return assign(ticket)
	})
	require.NoError(t, err)
	contracttest.Expect(t, testdb.ReadAll(t, store), "ticket.baseline.v1", "ticket.assigned.v1")
}

func TestATicketWithImportedHistoryTakesCommandsAfterItsBaseline(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := migrated(t, store)
		id := insertOldTicket(t, store)
		insertOldTicket(t, store)
		testdb.Append(t, store, tickets.State{Tenant: "acme", ID: id}.Stream(), outbox.Raw{Type: "ticket.noted"})
		_, err := repository.Backfill(t.Context(), archive.BackfillConfig{})
		require.NoError(t, err)
		state, err := repository.Update(t.Context(), "acme", id, assign)
		require.NoError(t, err)
		require.EqualValues(t, 3, state.Version)
	})
}
