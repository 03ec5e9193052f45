package admin_test

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestMain(m *testing.M) { testdb.Main(m) }

var (
	quiet   = slog.New(slog.DiscardHandler)
	billing = admin.ConsumerOwner("billing")
	accept  = outbox.SinkFunc(func(context.Context, []outbox.Message) []error { return nil })
)

func order(id string) outbox.Stream { return outbox.Stream{Tenant: "acme", Type: "order", ID: id} }

// event makes an event that a world's consumer applies, or fails on with the given text.
func event(id, failure string) outbox.Raw {
	return outbox.Raw{ID: id, Type: "order.changed", Payload: []byte(failure)}
}

// A world is a log, and a consumer of it in another database.
type world struct {
	*admin.Admin
	t         *testing.T
	log, home *outbox.Store
	consumer  *consumer.Consumer
	fixed     atomic.Bool

	mu      sync.Mutex
	applied []string
}

func eachWorld(t *testing.T, test func(*testing.T, *world)) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		w := &world{t: t, log: testdb.Open(t, newURL()), home: testdb.Open(t, newURL())}
		w.Admin = must(admin.New(admin.Database{Name: "shop", Store: w.log}, admin.Database{Name: "books", Store: w.home})).As("ada")
		w.consumer = must(consumer.New(w.home, consumer.Config{Name: "billing", Logger: quiet, Handlers: []consumer.Handler{
			consumer.HandleRaw("order.changed", func(_ context.Context, _ *consumer.Tx, m outbox.Message) error {
				if len(m.Payload) > 0 && !w.fixed.Load() {
					return outbox.Permanent(fmt.Errorf("order %s: %s", m.Stream.ID, m.Payload))
				}
				w.mu.Lock()
				defer w.mu.Unlock()
				w.applied = append(w.applied, m.ID)
				return nil
			}),
		}}))
		w.settle()
		test(t, w)
	})
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (w *world) settle() { require.NoError(w.t, w.consumer.Drain(w.t.Context())) }

func (w *world) drain(route relay.Route) error {
	return must(relay.New(w.log, relay.Config{Logger: quiet}, route)).Drain(w.t.Context())
}

func (w *world) deliver() {
	require.NoError(w.t, w.drain(relay.Route{Name: "main", Sink: w.consumer}))
}

func (w *world) status() admin.Status { return must(w.Status(w.t.Context())) }

func (w *world) heldIDs(filter admin.Filter, page admin.Page) (ids []string, total int) {
	list, total, err := w.Held(w.t.Context(), filter, page)
	require.NoError(w.t, err)
	for _, h := range list {
		ids = append(ids, h.ID)
	}
	return ids, total
}

// actions returns the record, oldest first.
func (w *world) actions() (lines []string) {
	for _, a := range must(w.Actions(w.t.Context(), 0)) {
		lines = append([]string{fmt.Sprintf("%s in %s: %s %s (%d) %s", a.Actor, a.Database, a.Verb, a.Target, a.Count, a.Reason)}, lines...)
	}
	return lines
}

func exec(t testing.TB, store *outbox.Store, statement string, args ...any) {
	t.Helper()
	_, err := sqldb.Of(store).WithTimeout(0).Exec(t.Context(), statement, args...)
	require.NoError(t, err)
}

// fill writes n messages into an empty log, each in its own stream, the last a
// minute ago and each a millisecond after the one before.
func fill(t testing.TB, store *outbox.Store, n int) {
	exec(t, store, `WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < $1)
		INSERT INTO postrider.messages (position, version, occurred_at, stored_at, flags, id, tenant, stream_type, stream_id,
			type, topic, key, content_type, headers, payload)
		SELECT i, 1, 0, {now} - 60000000 - CAST($1 - i AS bigint) * 1000, 0, 'e' || i, 'acme', 'order', 's' || i, 'order.changed', '', '', '', '', $2 FROM n`, n, []byte{})
}

func TestNewChecksItsDatabases(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	for want, databases := range map[string][]admin.Database{"no database": nil, "Store is nil": {{}}, `the Name "postrider"`: {{Store: store}, {Store: store}}} {
		_, err := admin.New(databases...)
		assert.ErrorContains(t, err, want)
	}
}

func TestBadRequestsAreRefusedAndNotRecorded(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		ctx := t.Context()
		second := func(_ any, err error) error { return err }
		third := func(_, _ any, err error) error { return err }
		for i, err := range []error{
			third(w.Held(ctx, admin.Filter{Reason: "ill"}, admin.Page{})),
			third(w.Held(ctx, admin.Filter{Stream: "42"}, admin.Page{})),
			third(w.Held(ctx, admin.Filter{Error: "\x00"}, admin.Page{})),
			third(w.Held(ctx, admin.Filter{}, admin.Page{Offset: -1})),
			third(w.Gaps(ctx, admin.GapFilter{}, admin.Page{Limit: 10_001})),
			second(w.TraceMessage(ctx, "\xff")),
			second(w.Retry(ctx, admin.Filter{}, -1)),
			second(w.Discard(ctx, admin.Filter{}, " ")),
			w.SkipGap(ctx, "billing", "", "lost"),
			w.Rewind(ctx, "main", -1),
		} {
			assert.ErrorIs(t, err, admin.ErrInvalid, i)
		}
		for i, err := range []error{
			third(w.Held(ctx, admin.Filter{Owner: admin.ConsumerOwner("biling")}, admin.Page{})),
			third(w.Gaps(ctx, admin.GapFilter{Consumer: "biling"}, admin.Page{})),
			second(w.Show(ctx, "", "absent")),
			second(w.Message(ctx, "absent")),
			second(w.TraceMessage(ctx, "absent")),
			second(w.TraceStream(ctx, order("absent"), 0, 0)),
			second(w.In("absent")),
			w.SkipGap(ctx, "billing", "acme/order/1", "lost"),
			w.Pause(ctx, admin.RouteOwner("billing")),
		} {
			assert.ErrorIs(t, err, admin.ErrNotFound, i)
		}
		assert.Empty(t, w.actions())
	})
}
