// Package transporttest is the conformance suite that every transport passes.
package transporttest

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

// A Server is a running broker that keeps its data across Stop and Start. A
// [testbroker.Server] is one.
type Server interface {
	URL() string
	Stop()
	Start() error
}

// A Transport says how to reach one kind of broker, and what it can do.
type Transport struct {
	// Server returns a server for one test. Topics are unique, so it may be shared.
	Server func(t *testing.T) Server
	// URL, if set, replaces Server in the tests that leave the server alone.
	URL func(t *testing.T) string
	// Sink opens a sink. The suite closes it if it is an io.Closer.
	Sink func(url string) (outbox.Sink, error)
	// Source opens a source. With SinkOnly, it is the test's own receiver.
	Source func(url, group string, topics []string) (outbox.Source, error)

	// SinkOnly leaves out the tests of sources.
	SinkOnly bool
	// Forgets says that a group gets only what was published after it first joined.
	Forgets bool
	// OneAtATime says that the source passes single messages.
	OneAtATime bool
	// OneMember says that one member of a group does all of its work at a time.
	OneMember bool
	// SizeSetting names the broker's limit on size, where Server is a [testbroker.Server] that has one.
	SizeSetting string
}

// Run runs the suite.
func Run(t *testing.T, transport Transport) {
	for _, test := range []struct {
		name    string
		applies bool
		run     func(*testing.T, Transport)
	}{
		{"KeepsBytesAndEnvelope", true, keepsBytesAndEnvelope},
		{"PassesOnUnreadableEnvelopes", !transport.SinkOnly, passesOnUnreadableEnvelopes},
		{"OffersAgainWhatWasRefused", !transport.SinkOnly, offersAgainWhatWasRefused},
		{"RedeliversToTheNextMember", !transport.SinkOnly, redeliversToTheNextMember},
		{"StartsANewGroupAtTheOldest", !transport.SinkOnly && !transport.Forgets, startsANewGroupAtTheOldest},
		{"BatchesABacklog", !transport.SinkOnly && !transport.OneAtATime, batchesABacklog},
		{"SharesWorkInAGroup", !transport.SinkOnly && !transport.OneMember, sharesWorkInAGroup},
		{"CountsNothingUnconfirmed", true, countsNothingUnconfirmed},
		{"KeepsOrderThroughCutConnections", true, keepsOrderThroughCutConnections},
		{"RecoversFromABlackHole", true, recoversFromABlackHole},
		{"OutlastsAnOutage", true, outlastsAnOutage},
		{"HoldsTheStreamOfAMessageTooLarge", transport.SizeSetting != "", holdsTheStreamOfAMessageTooLarge},
	} {
		if test.applies {
			t.Run(test.name, func(t *testing.T) { test.run(t, transport) })
		}
	}
}

// With adds parameters to a URL.
func With(url, parameters string) string {
	if strings.Contains(url, "?") {
		return url + "&" + parameters
	}
	return url + "?" + parameters
}

// A Fixture is a topic of one test's own.
type Fixture struct {
	Topic string

	t         testing.TB
	transport Transport
	url       string
}

// On returns a new topic on the broker at url.
func (tr Transport) On(t *testing.T, url string) *Fixture {
	return &Fixture{Topic: "t" + strings.ToLower(rand.Text()[:12]), t: t, transport: tr, url: url}
}

func (tr Transport) fixture(t *testing.T) *Fixture {
	if tr.URL != nil {
		return tr.On(t, tr.URL(t))
	}
	return tr.On(t, tr.Server(t).URL())
}

// proxied returns a fixture that reaches its server through a proxy.
func (tr Transport) proxied(t *testing.T) (*Fixture, *testbroker.Proxy) {
	server := tr.Server(t)
	var proxy *testbroker.Proxy
	if own, ok := server.(interface {
		Proxy(testing.TB) *testbroker.Proxy
	}); ok {
		proxy = own.Proxy(t)
	} else {
		proxy = testbroker.NewProxy(t, server.URL())
	}
	return tr.On(t, proxy.URL), proxy
}

// Sink opens a sink that is closed when the test ends.
func (f *Fixture) Sink() outbox.Sink {
	f.t.Helper()
	sink, err := f.transport.Sink(f.url)
	require.NoError(f.t, err)
	if closer, ok := sink.(io.Closer); ok {
		f.t.Cleanup(func() { _ = closer.Close() })
	}
	return sink
}

// Subscribe runs a member of a group, which feeds sink until stop is called.
func (f *Fixture) Subscribe(group string, sink outbox.Sink) (stop func()) {
	f.t.Helper()
	source, err := f.transport.Source(f.url, group+"_"+f.Topic, []string{f.Topic})
	require.NoError(f.t, err)
	return testdb.Background(f.t, func(ctx context.Context) error { return source.Deliver(ctx, sink) })
}

// Receive subscribes a new inbox.
func (f *Fixture) Receive() *Inbox {
	f.t.Helper()
	inbox := &Inbox{}
	f.Subscribe("main", inbox)
	return inbox
}

// Message returns a version of a stream on the fixture's topic.
func (f *Fixture) Message(streamID string, version int64) outbox.Message {
	return outbox.Message{
		ID: fmt.Sprintf("%s-%s-%d", f.Topic, streamID, version), Stream: outbox.Stream{Tenant: "acme", Type: f.Topic, ID: streamID},
		Version: version, Type: "thing.changed.v1", Topic: f.Topic, OccurredAt: time.Date(2026, 3, 4, 5, 6, 7, 891011000, time.UTC),
		ContentType: "application/json", Position: version, Payload: []byte(`{"n": 1}`),
	}
}

// Messages returns the first versions of n streams.
func (f *Fixture) Messages(prefix string, n int) []outbox.Message {
	batch := make([]outbox.Message, n)
	for i := range batch {
		batch[i] = f.Message(prefix+strconv.Itoa(i), 1)
	}
	return batch
}

// Send publishes until all is accepted, and allows no failure but an outage.
func Send(t testing.TB, sink outbox.Sink, batch ...outbox.Message) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var last error
	err := retry.Deliver(ctx, outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		results := sink.Publish(ctx, batch)
		for i, err := range results {
			if err != nil {
				last = err
				require.True(t, retry.IsOutage(err), "message %q: %v", batch[i].ID, err)
			}
		}
		return results
	}), batch)
	require.NoError(t, err, "the last failure: %v", last)
}

// RequireOutage checks that each of n messages failed as an outage.
func RequireOutage(t *testing.T, n int, results []error) {
	t.Helper()
	require.Len(t, results, n, "the batch was counted as sent")
	for _, err := range results {
		require.True(t, retry.IsOutage(err), "want an outage, got: %v", err)
		require.NotContains(t, err.Error(), testbroker.Password)
	}
}

// An Inbox is a sink that keeps the first copy of each message.
type Inbox struct {
	mu       sync.Mutex
	messages []outbox.Message
	seen     map[string]bool
}

// Publish accepts the batch.
func (in *Inbox) Publish(_ context.Context, batch []outbox.Message) []error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.seen == nil {
		in.seen = map[string]bool{}
	}
	for _, m := range batch {
		if !in.seen[m.ID] {
			in.seen[m.ID], in.messages = true, append(in.messages, m)
		}
	}
	return nil
}

// Len counts the distinct messages.
func (in *Inbox) Len() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return len(in.messages)
}

// Wait waits for exactly n distinct messages, and returns them as they arrived.
func (in *Inbox) Wait(t testing.TB, n int) []outbox.Message {
	t.Helper()
	testdb.WaitFor(t, strconv.Itoa(n)+" messages", func() bool { return in.Len() >= n })
	in.mu.Lock()
	defer in.mu.Unlock()
	require.Equal(t, n, len(in.messages), "distinct messages")
	return slices.Clone(in.messages)
}
