package tickets_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/tickets"
)

func migrated(t *testing.T, store *outbox.Store) *tickets.Repository {
	t.Helper()
	repository := tickets.NewRepository(store)
	require.NoError(t, repository.Migrate(t.Context()))
	return repository
}

func added(t *testing.T, repository *tickets.Repository, history string) tickets.State {
	t.Helper()
	ticket := ticketAfter(t, history)
	require.NoError(t, repository.Add(t.Context(), ticket))
	return ticket.State()
}

func TestEventsRaisedBeforeTheInsertCarryTheFinalID(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := migrated(t, store)
		state := added(t, repository, "assign start resolve close")
		stored, err := repository.Get(t.Context(), "acme", state.ID)
		require.NoError(t, err)
		require.Equal(t, state, stored)

		var types []string
		for _, m := range testdb.ReadAll(t, store) {
			var payload map[string]any
			require.NoError(t, json.Unmarshal(m.Payload, &payload))
			require.Equal(t, "1", payload["ticket_id"])
			require.Equal(t, outbox.Stream{Tenant: "acme", Type: "ticket", ID: "1"}, m.Stream)
			types = append(types, m.Type)
		}
		require.Equal(t, []string{"ticket.opened.v1", "ticket.assigned.v1", "ticket.started.v1", "ticket.resolved.v1", "ticket.closed.v1"}, types)
	})
}

func TestAFailedAppendTakesTheRowWithItAndARetryDoublesNothing(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		url := newURL()
		store := testdb.Open(t, url)
		repository := migrated(t, store)
		tiny, err := connect.Open(url, outbox.Config{MaxPayloadBytes: 8})
		require.NoError(t, err)
		defer tiny.Close()

		ticket := ticketAfter(t, "assign")
		require.ErrorAs(t, tickets.NewRepository(tiny).Add(t.Context(), ticket), new(*outbox.LimitError))
		require.Zero(t, ticket.State().ID)
		require.Empty(t, testdb.ReadAll(t, store))

		require.NoError(t, repository.Add(t.Context(), ticket))
		require.ErrorIs(t, repository.Add(t.Context(), ticket), tickets.ErrInvalid)
		states, err := repository.List(t.Context(), "acme", 0, 10)
		require.NoError(t, err)
		require.Equal(t, []tickets.State{ticket.State()}, states)
		messages := testdb.ReadAll(t, store)
		require.Len(t, messages, 2)
		require.Contains(t, string(messages[0].Payload), fmt.Sprintf(`"ticket_id":"%s"`, ticket.State().ID))
	})
}

func TestAFailedRowWriteTakesTheEventWithIt(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := migrated(t, store)
		added(t, repository, "assign")
		second := added(t, repository, "")
		_, err := store.DB().Exec(`CREATE UNIQUE INDEX one_ticket_each ON tickets (assignee)`)
		require.NoError(t, err)

		_, err = repository.Update(t.Context(), "acme", second.ID, func(t *tickets.Ticket) error { return t.Assign("agent-1", morning) })
		require.ErrorContains(t, err, "constraint")
		require.Len(t, testdb.ReadAll(t, store), 3)
	})
}

func TestAnUpdateThatWasOvertakenConflicts(t *testing.T) {
	repository := migrated(t, testdb.Open(t, testdb.PostgresURL(t))) // SQLite's one writer cannot be overtaken
	id := added(t, repository, "").ID
	_, err := repository.Update(t.Context(), "acme", id, func(slow *tickets.Ticket) error {
		_, err := repository.Update(t.Context(), "acme", id, func(t *tickets.Ticket) error { return t.Assign("fast", morning) })
		require.NoError(t, err)
		return slow.Assign("slow", morning)
	})
	var conflict *outbox.ConflictError
	require.ErrorAs(t, err, &conflict)
	require.Equal(t, [2]int64{1, 2}, [2]int64{conflict.Expected, conflict.Actual})
	state, err := repository.Get(t.Context(), "acme", id)
	require.NoError(t, err)
	require.Equal(t, "fast", state.Assignee)
}

func TestOneOfManyConcurrentCommandsWins(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := migrated(t, store)
		id := added(t, repository, "assign").ID
		results := make(chan error)
		for range 8 {
			go func() {
				_, err := repository.Update(t.Context(), "acme", id, func(t *tickets.Ticket) error { return t.Start(morning) })
				results <- err
			}()
		}
		won := 0
		for range 8 {
			if err := <-results; err == nil {
				won++
			} else {
				require.Regexp(t, "illegal transition|is at version 3, not the expected 2", err)
			}
		}
		require.Equal(t, 1, won)
		require.Len(t, testdb.ReadAll(t, store), 3)
	})
}

func TestManyProcessesMigrateAtOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		var group errgroup.Group
		for range 6 {
			group.Go(func() error { return tickets.NewRepository(store).Migrate(t.Context()) })
		}
		require.NoError(t, group.Wait())
	})
}
