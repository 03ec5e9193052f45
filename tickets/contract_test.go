package tickets_test

import (
	"errors"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/testfail"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/tickets"
)

const (
	samplesFile = "testdata/events.json"
	// In a repository of its own, this service would keep a copy of each deployed consumer's file.
	consumerFiles = "../reporting/testdata/requirements.json"
)

// captureEveryFormat takes a ticket through every event, and backfills two old ones.
// Reopened and Baseline each have two formats.
func captureEveryFormat(t *testing.T) []outbox.Message {
	store := contracttest.NewStore(t)
	repository := tickets.NewRepository(store)
	require.NoError(t, repository.Migrate(t.Context()))
	return contracttest.Capture(t, store, func() error {
		now := time.Now()
		ticket, err := tickets.Open("acme", "ann@example.com", "The printer is on fire", tickets.High, now)
		require.NoError(t, err)
		require.NoError(t, repository.Add(t.Context(), ticket))
		_, err = repository.Update(t.Context(), "acme", ticket.State().ID, func(ticket *tickets.Ticket) error {
			return errors.Join(ticket.Assign("bob", now), ticket.Start(now), ticket.Resolve(now), ticket.Reopen(now),
				ticket.Start(now), ticket.Resolve(now), ticket.Close(now), ticket.Reopen(now))
		})
		require.NoError(t, err)
		_, err = store.DB().Exec(`INSERT INTO tickets (tenant, requester, subject, priority, status, opened_at, closed_at, updated_at)
		VALUES ('acme', 'cy', 'Old and open', 'low', 'open', $1, NULL, $1), ('acme', 'cy', 'Old and closed', 'low', 'closed', $1, $1, $1)`, now)
		require.NoError(t, err)
		_, err = repository.Backfill(t.Context(), archive.BackfillConfig{})
		return err
	})
}

func TestContractOfTheEvents(t *testing.T) {
	messages := captureEveryFormat(t)
	contracttest.Expect(t, messages, "ticket.opened.v1", "ticket.assigned.v1", "ticket.started.v1", "ticket.resolved.v1",
		"ticket.reopened.v1", "ticket.started.v1", "ticket.resolved.v1", "ticket.closed.v1", "ticket.reopened.v1",
		"ticket.baseline.v1", "ticket.baseline.v1")
	contracttest.RecordSamples(t, samplesFile, messages)
	contracttest.Satisfy(t, consumerFiles, messages)
}

func TestContractARefusedCommandAppendsNothing(t *testing.T) {
	store := contracttest.NewStore(t)
	repository := tickets.NewRepository(store)
	require.NoError(t, repository.Migrate(t.Context()))
	ticket, err := tickets.Open("acme", "ann@example.com", "No sound", tickets.Low, time.Now())
	require.NoError(t, err)
	require.NoError(t, repository.Add(t.Context(), ticket))

	contracttest.ExpectNone(t, contracttest.Capture(t, store, func() error {
		_, err := repository.Update(t.Context(), "acme", ticket.State().ID, func(ticket *tickets.Ticket) error {
			return errors.Join(ticket.Assign("bob", time.Now()), ticket.Close(time.Now()))
		})
		require.ErrorIs(t, err, tickets.ErrTransition)
		return nil
	}))
}

// Each case appends the real events again with one fault in Opened, as a careless change would.
func TestContractBreakagesAreNamed(t *testing.T) {
	t.Setenv(contracttest.UpdateVariable, "")
	sound := captureEveryFormat(t)
	edited := func(pattern, with string) outbox.Raw {
		return outbox.Raw{Type: sound[0].Type, Payload: regexp.MustCompile(pattern).ReplaceAll(sound[0].Payload, []byte(with))}
	}
	for name, c := range map[string]struct {
		opened                outbox.Event
		inSamples, inConsumer string
	}{
		"raised before the id was known": {tickets.Opened{Requester: "ann", Subject: "Fire", Priority: tickets.High, At: time.Now()},
			`field "ticket_id" was a number in a string, and is now a placeholder id`,
			`field "ticket_id": expected a real id (or a field tagged optional or notid), got a placeholder id: "0"`},
		"a renamed field": {edited(`"subject"`, `"title"`),
			`field "subject" (a string) is gone`,
			`field "subject": expected a string, got nothing`},
		"a renamed event type": {outbox.Raw{Type: "ticket.created.v1", Payload: sound[0].Payload},
			`"ticket.opened.v1" is no longer appended: it was dropped or renamed`,
			`"ticket.created.v1" (version 1 of "acme/ticket/1"): it is neither handled nor ignored`},
		"a string turned into a number": {edited(`"1"`, `1`),
			`field "ticket_id" was a number in a string, and is now a number`,
			`field "ticket_id": expected a string, got a number: 1`},
		"a changed time format": {edited(`(\d)T([\d:]+)[.\d]*Z`, `$1 $2`),
			`field "at" was an RFC 3339 time, and is now a time like "yyyy-nn-nn nn:nn:nn"`,
			`field "at": expected a time in RFC 3339 form, got a string in another format`},
		"a dropped event": {nil,
			`"ticket.opened.v1" is no longer appended`,
			`there is a handler for "ticket.opened.v1", but no such event was appended`},
		"a changed topic": {outbox.Raw{Type: sound[0].Type, Payload: sound[0].Payload, Topic: "new-tickets"},
			`the topic was "ticket", and is now "new-tickets"`,
			`expected a topic among ["ticket"], got "new-tickets"`},
	} {
		t.Run(name, func(t *testing.T) {
			store := contracttest.NewStore(t)
			broken := contracttest.Capture(t, store, func() error {
				if c.opened != nil {
					testdb.Append(t, store, sound[0].Stream, c.opened)
				}
				for _, m := range sound[1:] {
					testdb.Append(t, store, m.Stream, outbox.Raw{Type: m.Type, Payload: m.Payload, Baseline: m.Baseline})
				}
				return nil
			})
			require.Contains(t, testfail.Of(t, func(t testing.TB) { contracttest.RecordSamples(t, samplesFile, broken) }), c.inSamples)
			require.Contains(t, testfail.Of(t, func(t testing.TB) { contracttest.Satisfy(t, consumerFiles, broken) }), c.inConsumer)
		})
	}
}
