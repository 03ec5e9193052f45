package transporttest

import (
	"context"
	"log/slog"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
)

const routeName = "conformance"

// A pipeline is a log, the real relay, the transport under test and an inbox.
type pipeline struct {
	*Fixture
	store       *outbox.Store
	sink        outbox.Sink
	inbox       *Inbox
	unsubscribe func()
	streams     []string // the lanes appended to
	appended    int
}

// newPipeline returns a pipeline that has carried one message, so that its
// connections are open and its group exists.
func newPipeline(f *Fixture) *pipeline {
	store, err := connect.Open(testdb.SQLiteURL(f.t), outbox.Config{MaxPayloadBytes: 4 << 20})
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = store.Close() })
	require.NoError(f.t, store.Migrate(f.t.Context()))
	p := &pipeline{Fixture: f, store: store, sink: f.Sink(), inbox: &Inbox{}, appended: 1}
	p.unsubscribe = f.Subscribe("main", p.inbox)
	Send(f.t, p.sink, f.Message("first", 1))
	p.inbox.Wait(f.t, 1)
	return p
}

// withoutSource stops the source while during runs, so that the order in which
// messages then arrive is the order in which the broker stored them.
func (p *pipeline) withoutSource(during func()) {
	if !p.transport.SinkOnly {
		p.unsubscribe()
		defer func() { p.unsubscribe = p.Subscribe("main", p.inbox) }()
	}
	during()
}

func (p *pipeline) append(streamID string, payload []byte) {
	stream := outbox.Stream{Type: p.Topic, ID: streamID}
	if testdb.Append(p.t, p.store, stream, outbox.Raw{Type: "thing.changed.v1", ContentType: "application/octet-stream", Payload: payload}) == 1 {
		p.streams = append(p.streams, stream.String())
	}
	p.appended++
}

// appendInTurn gives each of four streams n more versions.
func (p *pipeline) appendInTurn(n int) {
	for i := range 4 * n {
		p.append("s"+strconv.Itoa(i%4), noise(16))
	}
}

// relay returns a relay whose every call of the sink goes through around, if set.
func (p *pipeline) relay(config relay.Config, around outbox.SinkFunc) *relay.Relay {
	config.MaxBackoff, config.PollInterval, config.Logger = 20*time.Millisecond, 20*time.Millisecond, slog.New(slog.DiscardHandler)
	sink := p.sink
	if around != nil {
		ordered, ok := sink.(outbox.OrderedSink)
		sink = wrapped{around, ok && ordered.KeepsOrder()}
	}
	r, err := relay.New(p.store, config, relay.Route{Name: routeName, Sink: sink})
	require.NoError(p.t, err)
	return r
}

type wrapped struct {
	outbox.Sink
	ordered bool
}

func (w wrapped) KeepsOrder() bool { return w.ordered }

// held returns what the route holds.
func (p *pipeline) held() (entries []held.Entry) {
	require.NoError(p.t, sqldb.Of(p.store).Update(p.t.Context(), func(tx *sqldb.Tx) error {
		lanes, err := held.Route(routeName).Peek(tx, p.streams, 100)
		entries = nil
		for _, lane := range lanes {
			entries = append(entries, lane...)
		}
		return err
	}))
	return entries
}

// requireInOrder waits for n messages, and checks that no version came before its predecessor.
func (p *pipeline) requireInOrder(n int) {
	last := map[outbox.Stream]int64{}
	for _, m := range p.inbox.Wait(p.t, n) {
		require.Equal(p.t, last[m.Stream]+1, m.Version, "stream %s", m.Stream)
		last[m.Stream]++
	}
}

func keepsOrderThroughCutConnections(t *testing.T, tr Transport) {
	f, proxy := tr.proxied(t)
	p := newPipeline(f)
	p.appendInTurn(30)
	var calls atomic.Int64
	p.withoutSource(func() {
		require.NoError(t, p.relay(relay.Config{BatchSize: 12}, func(ctx context.Context, batch []outbox.Message) []error {
			if n := calls.Add(1); n%3 == 0 && n < 12 {
				// The broker stores some of the batch or all of it, and cannot say so.
				proxy.DropReplies()
				healed := make(chan struct{})
				time.AfterFunc(time.Duration(n)*10*time.Millisecond, func() {
					proxy.Cut()
					proxy.Heal()
					close(healed)
				})
				defer func() { <-healed }()
			}
			return p.sink.Publish(ctx, batch)
		}).Drain(t.Context()))
	})
	assert.Positive(t, proxy.Dropped())
	p.requireInOrder(p.appended)
	assert.Empty(t, p.held())
}

func outlastsAnOutage(t *testing.T, tr Transport) {
	server := tr.Server(t)
	p := newPipeline(tr.On(t, server.URL()))
	var down atomic.Bool
	var failures atomic.Int64
	r := p.relay(relay.Config{}, func(ctx context.Context, batch []outbox.Message) []error {
		if !down.Load() {
			return p.sink.Publish(ctx, batch)
		}
		ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		defer cancel()
		failures.Add(1)
		return p.sink.Publish(ctx, batch)
	})

	p.withoutSource(func() {
		p.appendInTurn(3) // these are only on the broker when it stops
		require.NoError(t, r.Drain(t.Context()))
		server.Stop()
	})
	down.Store(true)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	RequireOutage(t, 2, p.sink.Publish(ctx, p.Messages("lost", 2)))
	RequireOutage(t, 2, p.Sink().Publish(ctx, p.Messages("lost", 2)))

	p.appendInTurn(3)
	testdb.Background(t, r.Run)
	// Three failures can hold a stream. With no cap on the backoff, thirty would take years.
	testdb.WaitFor(t, "thirty failed attempts", func() bool { return failures.Load() >= 30 })
	assert.Error(t, r.Ready())
	assert.Empty(t, p.held())

	down.Store(false)
	require.NoError(t, server.Start())
	p.requireInOrder(p.appended)
	testdb.WaitFor(t, "the relay to be ready, with nothing held", func() bool { return r.Ready() == nil && len(p.held()) == 0 })
}

func recoversFromABlackHole(t *testing.T, tr Transport) {
	f, proxy := tr.proxied(t)
	p := newPipeline(f)
	config := relay.Config{PublishTimeout: 2 * time.Second, ShutdownTimeout: 100 * time.Millisecond}
	r := p.relay(config, nil)
	stop := testdb.Background(t, r.Run)
	testdb.WaitFor(t, "the relay to be ready", func() bool { return r.Ready() == nil })

	proxy.BlackHole()
	p.appendInTurn(1)
	testdb.WaitFor(t, "the relay not to be ready", func() bool { return r.Ready() != nil })
	proxy.Heal() // the sink's and the source's old connections stay silent
	p.requireInOrder(p.appended)
	testdb.WaitFor(t, "the relay to be ready again", func() bool { return r.Ready() == nil })
	stop()

	// With no time limit on a publish, only the shutdown can end it.
	config.PublishTimeout = time.Hour
	var publishing, stopped atomic.Bool
	stop = testdb.Background(t, p.relay(config, func(ctx context.Context, batch []outbox.Message) []error {
		publishing.Store(true)
		return p.sink.Publish(ctx, batch)
	}).Run)
	proxy.BlackHole()
	p.appendInTurn(1)
	testdb.WaitFor(t, "a publish", publishing.Load)
	go func() {
		stop()
		p.unsubscribe()
		stopped.Store(true)
	}()
	testdb.WaitFor(t, "the relay and the source to stop", stopped.Load)
	assert.Empty(t, p.held())
	proxy.Cut()
}

func holdsTheStreamOfAMessageTooLarge(t *testing.T, tr Transport) {
	server := tr.Server(t).(*testbroker.Server)
	require.NoError(t, server.SetLimit(1<<20))
	p := newPipeline(tr.On(t, server.URL()))
	p.appendInTurn(1)
	p.append("s1", noise(3<<19))
	p.append("s1", noise(16))
	p.appendInTurn(2)
	testdb.Background(t, p.relay(relay.Config{}, nil).Run)

	const stuck = 4 // versions 2 to 5 of s1
	testdb.WaitFor(t, "the stream to be held", func() bool { return len(p.held()) == stuck })
	head := p.held()[0]
	assert.Equal(t, int64(2), head.Message.Version)
	assert.False(t, head.Ready, "it waits for an operator")
	var reason string
	require.NoError(t, p.store.DB().QueryRowContext(t.Context(), sqldb.Of(p.store).Rewrite(`SELECT error FROM postrider.held WHERE seq = $1`), head.Seq).Scan(&reason))
	assert.Regexp(t, "raise .*"+tr.SizeSetting, reason)
	p.append("s2", noise(16))
	p.requireInOrder(p.appended - stuck)

	require.NoError(t, server.SetLimit(4<<20))
	require.NoError(t, sqldb.Of(p.store).Update(t.Context(), func(tx *sqldb.Tx) error {
		_, err := held.RequestRetry(tx, []int64{head.Seq}, 0, 0)
		return err
	}))
	p.requireInOrder(p.appended)
}
