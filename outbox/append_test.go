package outbox_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

type placed struct {
	OrderID string `json:"order_id"`
}

func (placed) EventType() string { return "order.placed.v1" }

type ownCodec struct{ err error }

func (ownCodec) EventType() string                       { return "own" }
func (ownCodec) EventTopic() string                      { return "audit" }
func (ownCodec) IsBaseline() bool                        { return true }
func (c ownCodec) MarshalEvent() (string, []byte, error) { return "text/plain", []byte("hi"), c.err }

// awkward has what an array literal, a JSON encoder or a driver might change.
var awkward = outbox.Raw{ID: "NULL", Type: `{a,"b"}\`, Topic: " ", Key: "postrider.x $1 {now}", ContentType: "x/'y'",
	Headers:    map[string]string{"nul": "\x00", "ü": "<\r\n>", "empty": ""},
	OccurredAt: time.Date(1969, 7, 20, 20, 17, 40, 123456789, time.FixedZone("", -8*3600)), Payload: []byte("\x00\xff\\x41\"{} ")}

func requireAwkward(t *testing.T, m outbox.Message) {
	t.Helper()
	require.Equal(t, outbox.Message{ID: awkward.ID, Stream: m.Stream, Version: m.Version, Position: m.Position, Type: awkward.Type,
		Topic: awkward.Topic, Key: awkward.Key, ContentType: awkward.ContentType, Headers: awkward.Headers, Payload: awkward.Payload,
		OccurredAt: time.Date(1969, 7, 21, 4, 17, 40, 123456000, time.UTC)}, m)
}

func TestAMessageIsStoredOnlyIfItsTransactionCommits(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		require.NoError(t, pending(t, store, order(1), named("lost")).Rollback())
		tx := pending(t, store, order(1), placed{"1"}, ownCodec{}, &awkward, named("empty"))
		require.NoError(t, store.AppendUnordered(t.Context(), tx, "acme", named("alone"), named("too")))
		require.Empty(t, testdb.ReadAll(t, store))
		require.NoError(t, tx.Commit())

		log := testdb.ReadAll(t, store)
		require.Len(t, log, 6)
		require.EqualValues(t, 7, uuid.MustParse(log[0].ID)[6]>>4)
		require.WithinDuration(t, time.Now(), log[0].OccurredAt, time.Hour)
		require.Equal(t, outbox.Message{ID: log[0].ID, Stream: order(1), Version: 1, Type: "order.placed.v1", Topic: "order", Position: log[0].Position,
			OccurredAt: log[0].OccurredAt, ContentType: "application/json", Payload: []byte(`{"order_id":"1"}`)}, log[0])
		require.Equal(t, []any{"audit", "text/plain", "hi", true}, []any{log[1].Topic, log[1].ContentType, string(log[1].Payload), log[1].Baseline})
		requireAwkward(t, log[2])
		require.Equal(t, []any{int64(4), []byte{}}, []any{log[3].Version, log[3].Payload})
		for _, m := range log[4:] {
			require.Equal(t, []any{outbox.Stream{Tenant: "acme"}, int64(0), m.Type}, []any{m.Stream, m.Version, m.Topic})
		}
	})
}

func TestAConflictGivesBothVersionsAndWritesNothing(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, order(1), named("a"), named("b"))
		tx := begin(t, store)
		for _, want := range []outbox.ConflictError{{order(1), 0, 2}, {order(1), 1, 2}, {order(1), 3, 2}, {order(2), 1, 0}} {
			_, err := store.Append(t.Context(), tx, want.Stream, want.Expected, named("lost"))
			var conflict *outbox.ConflictError
			require.ErrorAs(t, err, &conflict)
			require.Equal(t, want, *conflict)
		}
		version, err := store.Append(t.Context(), tx, order(1), 2, named("c"))
		require.NoError(t, err, "the transaction goes on")
		require.EqualValues(t, 3, version)
		require.NoError(t, tx.Commit())
		require.Equal(t, 1, value[int](t, store, `SELECT count(*) FROM postrider.streams`))
		require.Equal(t, 3, value[int](t, store, `SELECT max(position) FROM postrider.messages`), "no position was drawn")
	})
}

func TestAFailedAppendCannotBeHalfCommitted(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		tx := begin(t, store)
		twice := outbox.Raw{ID: "same", Type: "t"}
		_, err := store.Append(t.Context(), tx, order(1), outbox.NewStream, twice, twice)
		require.Error(t, err)
		_ = tx.Commit() // by a caller who ignores the error
		require.Empty(t, testdb.ReadAll(t, store))
		require.EqualValues(t, 1, testdb.Append(t, store, order(1), named("a")))
	})
}

func TestConcurrentAppendsTakeEachVersionOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		appendAll := func(stream outbox.Stream, expected int64) (won int) {
			results := make(chan error)
			for range 12 {
				go func() {
					tx, err := store.DB().Begin()
					if err == nil {
						_, err = store.Append(t.Context(), tx, stream, expected, named("first"), named("second"))
						err = errors.Join(err, tx.Commit())
					}
					results <- err
				}()
			}
			for range 12 {
				if err := <-results; err == nil {
					won++
				} else {
					require.ErrorContains(t, err, fmt.Sprintf("is at version %d, not the expected %d", expected+2, expected))
				}
			}
			return won
		}
		require.Equal(t, 12, appendAll(order(1), outbox.AnyVersion))
		for i, m := range testdb.ReadAll(t, store) {
			require.Equal(t, []any{int64(i + 1), []string{"first", "second"}[i%2]}, []any{m.Version, m.Type})
		}
		require.Equal(t, 1, appendAll(order(2), outbox.NewStream))
		require.Equal(t, 1, appendAll(order(2), 2))
	})
}

func TestAPositionIsDrawnOnlyOnceTheStreamIsLocked(t *testing.T) {
	store := postgres(t)
	first, second := pending(t, store, order(1), named("v1")), begin(t, store)
	var group errgroup.Group
	group.Go(func() error {
		_, err := store.Append(t.Context(), second, order(1), outbox.AnyVersion, named("v3"))
		return errors.Join(err, second.Commit())
	})
	waitForLockWaiter(t, store)
	require.NoError(t, errors.Join(add(t, store, first, order(1), named("v2")).Commit(), group.Wait()))
	require.Equal(t, []string{"v1", "v2", "v3"}, names(testdb.ReadAll(t, store)))
}

func TestATransactionHasAnIDBeforeItsPositionIsStored(t *testing.T) {
	store := postgres(t)
	// The trigger runs after the draw and before the insert, which would take an id anyway.
	// nextval takes one only when it logs the sequence, as on its first call.
	testdb.Append(t, store, order(1), named("first"))
	run(t, store.DB(), `CREATE FUNCTION require_id() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			ASSERT pg_current_xact_id_if_assigned() IS NOT NULL; RETURN NEW; END $$`,
		`CREATE TRIGGER require_id BEFORE INSERT ON postrider.messages FOR EACH ROW EXECUTE FUNCTION require_id()`)
	testdb.Append(t, store, order(1), named("in a stream"))
	require.NoError(t, store.AppendUnordered(t.Context(), begin(t, store), "", named("in none")))
}

func TestAnAppendRaisesSynchronousCommitOnlyFromOff(t *testing.T) {
	store := postgres(t)
	store.DB().SetMaxOpenConns(1)
	for session, want := range map[string]string{"off": "local", "on": "on", "remote_apply": "remote_apply"} {
		run(t, store.DB(), `SET synchronous_commit = `+session)
		tx := pending(t, store, order(1), named("a"))
		var during string
		require.NoError(t, errors.Join(tx.QueryRow(`SHOW synchronous_commit`).Scan(&during), tx.Commit()))
		require.Equal(t, want, during)
		require.Equal(t, session, value[string](t, store, `SHOW synchronous_commit`))
	}
}

func TestASequenceBehindTheLogFailsTheAppendAndNamesTheRemedy(t *testing.T) {
	store := postgres(t)
	require.NoError(t, pending(t, store, order(1), named("leaves position 1 free")).Rollback())
	testdb.Append(t, store, order(1), named("a"))
	run(t, store.DB(), `ALTER SEQUENCE postrider.positions RESTART`)
	_, err := store.Append(t.Context(), begin(t, store, serializable), order(2), outbox.NewStream, named("behind every reader"))
	require.ErrorContains(t, err, "sequence is behind the log")
	run(t, store.DB(), `ALTER SEQUENCE postrider.positions RESTART`)
	_, err = store.Append(t.Context(), begin(t, store), order(2), outbox.NewStream, named("behind every reader"))
	require.ErrorContains(t, err, "sequence is behind the log")

	_, remedy, _ := strings.Cut(err.Error(), "run: ")
	remedy, _, _ = strings.Cut(remedy, " (PR002)")
	run(t, store.DB(), remedy)
	testdb.Append(t, store, order(3), named("b"))
	require.Equal(t, []string{"a", "b"}, names(testdb.ReadAll(t, store)))
}

func TestBadAppendsAreRefusedAndTheTransactionGoesOn(t *testing.T) {
	long := strings.Repeat("é", 128)
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		tx := begin(t, store)
		for _, id := range []string{"", "0", uuid.Nil().String()} {
			_, err := store.Append(t.Context(), tx, outbox.Stream{Type: "order", ID: id}, outbox.NewStream, named("a"))
			require.ErrorIs(t, err, outbox.ErrPlaceholderID)
		}
		for want, stream := range map[string]outbox.Stream{
			"stream type is empty": {ID: "1"}, "tenant: 256 bytes": {Tenant: long, Type: "t", ID: "1"},
			"stream id: 256 bytes": {Type: "t", ID: long}, "no NUL": {Type: "t", ID: "1\x00"},
		} {
			_, err := store.Append(t.Context(), tx, stream, outbox.NewStream, named("a"))
			require.ErrorContains(t, err, want)
		}
		for _, c := range []struct {
			want  string
			event outbox.Event
		}{
			{"is nil", nil}, {"is nil", (*placed)(nil)}, {"is nil", (*outbox.Raw)(nil)},
			{"no codec", ownCodec{errors.New("no codec")}}, {"event type is empty", outbox.Raw{}},
			{"payload: 1048577 bytes, over the limit of 1048576", outbox.Raw{Type: "t", Payload: make([]byte, 1<<20+1)}},
			{"headers: 16385 bytes, over the limit of 16384", outbox.Raw{Type: "t", Headers: map[string]string{"h": strings.Repeat("x", 16384)}}},
			{"header name: 256 bytes", outbox.Raw{Type: "t", Headers: map[string]string{long: ""}}},
			{"header name is empty", outbox.Raw{Type: "t", Headers: map[string]string{"": "x"}}},
			{"must be UTF-8", outbox.Raw{Type: "t", Headers: map[string]string{"h": "\xff"}}},
			{"event type: 256 bytes", named(long)}, {"topic: 256", outbox.Raw{Type: "t", Topic: long}},
			{"years 1 to 9999", outbox.Raw{Type: "t", OccurredAt: time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)}},
		} {
			_, err := store.Append(t.Context(), tx, order(1), outbox.NewStream, named("good"), c.event)
			require.ErrorContains(t, err, "event 2 of 2")
			require.ErrorContains(t, err, c.want)
		}
		_, err := store.Append(t.Context(), tx, order(1), -2, named("a"))
		require.ErrorContains(t, err, "negative")

		largest := outbox.Raw{Type: strings.Repeat("t", 255), Payload: make([]byte, 1<<20), Headers: map[string]string{"h": strings.Repeat("x", 16383)}}
		require.NoError(t, add(t, store, tx, order(1), largest).Commit())
		require.Equal(t, []string{largest.Type}, names(testdb.ReadAll(t, store)))
	})
}

func TestADeferredEventKeepsItsPlaceAndSurvivesARetry(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		var recorder outbox.Recorder[int]
		var builtFor []int
		recorder.Raise(named("before"))
		recorder.RaiseWithID(func(id int) outbox.Event {
			builtFor = append(builtFor, id)
			return placed{fmt.Sprint(id)}
		})
		recorder.Raise(named("after"))
		require.Empty(t, builtFor)

		require.NoError(t, pending(t, store, order(7), recorder.Events(7)...).Rollback())
		require.NoError(t, pending(t, store, order(8), recorder.Events(8)...).Commit())
		recorder.Clear()
		require.Zero(t, recorder.Len())
		log := testdb.ReadAll(t, store)
		require.Equal(t, []string{"before", "order.placed.v1", "after"}, names(log))
		require.JSONEq(t, `{"order_id":"8"}`, string(log[1].Payload))
	})
}
