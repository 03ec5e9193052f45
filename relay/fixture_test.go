package relay_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestMain(m *testing.M) { testdb.Main(m) }

var (
	errDown   = outbox.Unavailable(errors.New("the broker is down"), 0)
	errPoison = errors.New("the broker choked")
	errTooBig = outbox.Permanent(errors.New("too large"))
	event     = outbox.Raw{Type: "noted", Payload: []byte(`{}`)}
)

// A sink takes what its script allows, and records any message that it takes
// before the previous version.
type sink struct {
	ordered bool

	mu       sync.Mutex
	script   func(context.Context, *outbox.Message) error
	calls    int
	batches  [][]outbox.Message // what each call accepted
	counts   map[string]int     // by name
	ids      map[string]bool
	versions map[outbox.Stream]int64
	faults   []string
}

// newSink returns a sink that fails the test if a stream reaches it out of order.
func newSink(t *testing.T) *sink {
	s := newLenientSink()
	t.Cleanup(func() { require.Empty(t, s.faults) })
	return s
}

func newLenientSink() *sink {
	return &sink{counts: map[string]int{}, ids: map[string]bool{}, versions: map[outbox.Stream]int64{}}
}

// name is "a2" for version 2 of stream a.
func name(m *outbox.Message) string { return fmt.Sprint(m.Stream.ID, m.Version) }

func (s *sink) KeepsOrder() bool { return s.ordered }

func (s *sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	s.mu.Lock()
	script := s.script
	s.calls++
	s.mu.Unlock()

	results := make([]error, len(batch))
	last := map[outbox.Stream]error{}
	var accepted []outbox.Message
	var faults []string
	for i := range batch {
		m := &batch[i]
		before, repeated := last[m.Stream]
		if repeated && m.HasStream() && !s.ordered {
			faults = append(faults, name(m)+" shared a call with its stream")
		}
		if m.HasStream() && before != nil {
			results[i] = before
		} else if script != nil {
			results[i] = script(ctx, m)
		}
		if last[m.Stream] = results[i]; results[i] == nil {
			accepted = append(accepted, *m)
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.batches, s.faults = append(s.batches, accepted), append(s.faults, faults...)
	for _, m := range accepted {
		if m.Version > s.versions[m.Stream]+1 {
			s.faults = append(s.faults, name(&m)+" came early")
		}
		s.versions[m.Stream], s.ids[m.ID] = max(s.versions[m.Stream], m.Version), true
		s.counts[name(&m)]++
	}
	return results
}

func (s *sink) play(script func(context.Context, *outbox.Message) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.script = script
}

// fail makes the named messages, or all, meet err.
func (s *sink) fail(err error, names ...string) {
	s.play(func(_ context.Context, m *outbox.Message) error {
		if len(names) == 0 || slices.Contains(names, name(m)) {
			return err
		}
		return nil
	})
}

func (s *sink) heal() { s.play(nil) }

// freeze makes the sink block at a message until thaw, or its context ends.
func (s *sink) freeze(at string) (frozen <-chan struct{}, thaw func()) {
	reached, thawed := make(chan struct{}), make(chan struct{})
	reach := sync.OnceFunc(func() { close(reached) })
	s.play(func(ctx context.Context, m *outbox.Message) error {
		if name(m) != at {
			return nil
		}
		reach()
		select {
		case <-thawed:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	return reached, sync.OnceFunc(func() { close(thawed) })
}

func locked[T any](s *sink, read func() T) T {
	s.mu.Lock()
	defer s.mu.Unlock()
	return read()
}

func (s *sink) count(name string) int { return locked(s, func() int { return s.counts[name] }) }
func (s *sink) distinct() int         { return locked(s, func() int { return len(s.ids) }) }

func (s *sink) messages() []outbox.Message {
	return locked(s, func() []outbox.Message { return slices.Concat(s.batches...) })
}

func (s *sink) names() (names []string) {
	for _, m := range s.messages() {
		names = append(names, name(&m))
	}
	return names
}

func (s *sink) waitFor(t *testing.T, names ...string) {
	t.Helper()
	for _, name := range names {
		testdb.WaitFor(t, name, func() bool { return s.count(name) > 0 })
	}
}

func (s *sink) waitForCalls(t *testing.T, more int) {
	t.Helper()
	calls := func() int { return locked(s, func() int { return s.calls }) }
	goal := calls() + more
	testdb.WaitFor(t, "more calls", func() bool { return calls() >= goal })
}

// each runs a test on both databases, beside the other tests.
func each(t *testing.T, test func(*testing.T, *outbox.Store)) {
	t.Parallel()
	testdb.Each(t, test)
}

// eachSink runs a test on both databases with both kinds of sink.
func eachSink(t *testing.T, test func(*testing.T, *outbox.Store, *sink)) {
	t.Parallel()
	for _, ordered := range []bool{false, true} {
		t.Run(fmt.Sprint("ordered=", ordered), func(t *testing.T) {
			testdb.Each(t, func(t *testing.T, store *outbox.Store) {
				s := newSink(t)
				s.ordered = ordered
				test(t, store, s)
			})
		})
	}
}

func postgres(t *testing.T) *outbox.Store { return testdb.Open(t, testdb.PostgresURL(t)) }

// quick retries at once, and has a lease that no busy machine loses.
func quick() relay.Config {
	return relay.Config{PollInterval: 20 * time.Millisecond, MaxBackoff: 5 * time.Millisecond, Lease: time.Hour,
		Logger: slog.New(slog.DiscardHandler)}
}

func batchesOf(size int) relay.Config {
	config := quick()
	config.BatchSize = size
	return config
}

const route = "main"

func to(s outbox.Sink) relay.Route { return relay.Route{Name: route, Sink: s} }

func newRelay(t *testing.T, store *outbox.Store, config relay.Config, routes ...relay.Route) *relay.Relay {
	t.Helper()
	r, err := relay.New(store, config, routes...)
	require.NoError(t, err)
	return r
}

func start(t *testing.T, store *outbox.Store, config relay.Config, routes ...relay.Route) (_ *relay.Relay, stop func()) {
	t.Helper()
	r := newRelay(t, store, config, routes...)
	return r, testdb.Background(t, r.Run)
}

func drain(t *testing.T, store *outbox.Store, config relay.Config, routes ...relay.Route) error {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	return newRelay(t, store, config, routes...).Drain(ctx)
}

// outcome runs fn in the background, and returns a function that waits for its error.
func outcome(t *testing.T, fn func(context.Context) error) func() error {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	done := make(chan error, 1)
	go func() { done <- fn(ctx) }()
	wait := sync.OnceValue(func() error { return <-done })
	t.Cleanup(func() {
		cancel()
		_ = wait()
	})
	return wait
}

func stream(id string) outbox.Stream { return outbox.Stream{Tenant: "acme", Type: "ticket", ID: id} }

func begin(t *testing.T, store *outbox.Store) *sql.Tx {
	t.Helper()
	tx, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	return tx
}

// writeIn appends one event to the stream of each letter.
func writeIn(t *testing.T, store *outbox.Store, tx *sql.Tx, letters string) *sql.Tx {
	t.Helper()
	for _, id := range letters {
		_, err := store.Append(t.Context(), tx, stream(string(id)), outbox.AnyVersion, event)
		require.NoError(t, err)
	}
	return tx
}

func write(t *testing.T, store *outbox.Store, letters string) {
	t.Helper()
	require.NoError(t, writeIn(t, store, begin(t, store), letters).Commit())
}

func exec(t *testing.T, store *outbox.Store, statement string, args ...any) {
	t.Helper()
	_, err := sqldb.Of(store).Exec(t.Context(), statement, args...)
	require.NoError(t, err)
}

func column[T any](t *testing.T, store *outbox.Store, query string, args ...any) (values []T) {
	t.Helper()
	require.NoError(t, sqldb.Of(store).View(t.Context(), func(tx *sqldb.Tx) (err error) {
		values, err = tx.Column[T](query, args...)
		return err
	}))
	return values
}

// routeHas reports whether the main route's row meets a condition.
func routeHas(t *testing.T, store *outbox.Store, condition string) bool {
	t.Helper()
	return len(column[string](t, store, `SELECT name FROM postrider.routes WHERE name = $1 AND `+condition, route)) > 0
}

func waitForRoute(t *testing.T, store *outbox.Store, condition string) {
	t.Helper()
	testdb.WaitFor(t, "the route to have "+condition, func() bool { return routeHas(t, store, condition) })
}

// heldNow describes each held message, as in "a2 rejected".
func heldNow(t *testing.T, store *outbox.Store) []string {
	t.Helper()
	return column[string](t, store, `SELECT replace(lane, 'acme/ticket/', '') || version || ' ' || reason FROM postrider.held ORDER BY lane, version`)
}

func waitForHeld(t *testing.T, store *outbox.Store, want ...string) {
	t.Helper()
	testdb.WaitFor(t, fmt.Sprint("held to be ", want), func() bool { return slices.Equal(heldNow(t, store), want) })
}

func requestRetry(t *testing.T, store *outbox.Store, delay time.Duration) {
	t.Helper()
	for _, seq := range column[int64](t, store, `SELECT seq FROM postrider.held WHERE reason = 'rejected' OR next_try > {now}`) {
		require.NoError(t, sqldb.Of(store).Update(t.Context(), func(tx *sqldb.Tx) error {
			_, err := held.RequestRetry(tx, []int64{seq}, delay, 0)
			return err
		}))
	}
}

func requestDiscard(t *testing.T, store *outbox.Store, version int) {
	t.Helper()
	seqs := column[int64](t, store, `SELECT seq FROM postrider.held WHERE version = $1`, version)
	require.NoError(t, sqldb.Of(store).Update(t.Context(), func(tx *sqldb.Tx) error {
		_, err := held.RequestDiscard(tx, seqs, "unwanted")
		return err
	}))
}

func waitUntilReady(t *testing.T, r *relay.Relay, ready bool) {
	t.Helper()
	testdb.WaitFor(t, fmt.Sprint("readiness to be ", ready), func() bool { return (r.Ready() == nil) == ready })
}
