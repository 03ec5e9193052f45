package transporttest

import (
	"context"
	"errors"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cloudevents/sdk-go/v2/binding"
	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

// RunSecure checks TLS and authentication against a [testbroker.SecureURL].
func RunSecure(t *testing.T, tr Transport, secure *url.URL) {
	ping := func(sink outbox.Sink) error { return sink.(interface{ Ping(context.Context) error }).Ping(t.Context()) }
	f := tr.On(t, secure.String())
	inbox, sink, m := f.Receive(), f.Sink(), f.Message("s", 1)
	Send(t, sink, m)
	assert.Equal(t, []outbox.Message{m}, inbox.Wait(t, 1))
	assert.NoError(t, ping(sink))

	for name, c := range map[string]struct {
		spoil func(u *url.URL, query url.Values)
		cause string
	}{
		"wrong password": {
			func(u *url.URL, _ url.Values) { u.User = url.UserPassword(testbroker.User, testbroker.Password+"!") }, "(?i)auth|password",
		},
		"unknown authority":     {func(_ *url.URL, query url.Values) { query.Del("tls_ca") }, "certificate"},
		"wrong server name":     {func(_ *url.URL, query url.Values) { query.Set("tls_server_name", "other.test") }, "other.test"},
		"no client certificate": {func(_ *url.URL, query url.Values) { query.Del("tls_cert"); query.Del("tls_key") }, "."},
	} {
		t.Run(name, func(t *testing.T) {
			spoiled, query := *secure, secure.Query()
			c.spoil(&spoiled, query)
			spoiled.RawQuery = query.Encode()
			sink := tr.On(t, spoiled.String()).Sink()
			results := sink.Publish(t.Context(), []outbox.Message{m})
			RequireOutage(t, 1, results)
			assert.Regexp(t, c.cause, results[0].Error())
			assert.Error(t, ping(sink))
		})
	}
}

// RunMissingDestination checks that the relay counts nothing as sent while the
// broker at url has nowhere to keep it, and sends it all once provide has run.
func RunMissingDestination(t *testing.T, tr Transport, url string, provide func(topic string) *Inbox) {
	f := tr.On(t, url)
	p := &pipeline{Fixture: f, store: testdb.Open(t, testdb.SQLiteURL(t)), sink: f.Sink()}
	p.appendInTurn(3)
	var failures atomic.Int64
	r := p.relay(relay.Config{}, func(ctx context.Context, batch []outbox.Message) []error {
		results := p.sink.Publish(ctx, batch)
		if failures.Add(1) == 1 {
			assert.ErrorContains(t, errors.Join(results...), f.Topic)
		}
		return results
	})
	RequireOutage(t, 1, p.sink.Publish(t.Context(), f.Messages("lost", 1)))
	testdb.Background(t, r.Run)
	testdb.WaitFor(t, "five attempts", func() bool { return failures.Load() >= 5 })
	assert.Error(t, r.Ready())
	assert.Empty(t, p.held())
	p.inbox = provide(f.Topic)
	p.requireInOrder(p.appended)
}

// RunWatermill checks that Watermill's subscriber reads what the sink publishes,
// and that the source reads what Watermill's publisher does.
func RunWatermill(f *Fixture, publisher message.Publisher, subscriber message.Subscriber) {
	t := f.t
	defer publisher.Close()
	defer subscriber.Close()
	ours, inbox := f.Message("s", 1), f.Receive()
	ours.Headers = map[string]string{"correlation_id": "c 1"}
	sink := f.Sink()
	Send(t, sink, f.Message("first", 1))
	inbox.Wait(t, 1)
	received, err := subscriber.Subscribe(t.Context(), f.Topic)
	require.NoError(t, err)

	Send(t, sink, ours)
	for found := false; !found; {
		select {
		case got := <-received:
			got.Ack()
			if found = got.UUID == ours.ID; found {
				assert.Equal(t, "c 1", got.Metadata.Get("correlation_id"))
				assert.Equal(t, ours.Payload, []byte(got.Payload))
			}
		case <-time.After(2 * time.Minute):
			t.Fatal("Watermill's subscriber did not get the message")
		}
	}

	theirs := message.NewMessage("their-uuid", []byte("\x00\xff"))
	theirs.Metadata = message.Metadata{"name": "OrderPaid", "correlation_id": "c 2"}
	require.NoError(t, publisher.Publish(f.Topic, theirs))
	assert.Contains(t, inbox.Wait(t, 3), outbox.Message{
		ID: "their-uuid", Type: "OrderPaid", Topic: f.Topic, Payload: []byte("\x00\xff"),
		Headers: map[string]string{"name": "OrderPaid", "correlation_id": "c 2"},
	})
}

// RunCloudEvents checks the same with the CloudEvents SDK. read returns the first
// message of the topic, and write publishes one in the mode that ctx asks for.
func RunCloudEvents(f *Fixture, read func() binding.Message, write func(ctx context.Context, m binding.Message)) {
	t, ours := f.t, f.Message("s", 3)
	Send(t, f.Sink(), ours)
	got, err := binding.ToEvent(t.Context(), read())
	require.NoError(t, err)
	require.NoError(t, got.Validate())
	assert.Equal(t, []any{ours.ID, ours.Type, "s", ours.OccurredAt, ours.ContentType, ours.Payload, "3", "acme"},
		[]any{got.ID(), got.Type(), got.Subject(), got.Time(), got.DataContentType(), got.Data(), got.Extensions()["streamversion"], got.Extensions()["tenant"]})

	for mode, ctx := range map[string]context.Context{
		"binary": binding.WithForceBinary(t.Context()), "structured": binding.WithForceStructured(t.Context()),
	} {
		theirs := event.New()
		theirs.SetID(mode)
		theirs.SetSource("/shop")
		theirs.SetType("order.paid")
		theirs.SetTime(ours.OccurredAt)
		require.NoError(t, theirs.SetData(event.ApplicationJSON, map[string]int{"cents": 5}))
		write(ctx, binding.ToMessage(&theirs))
	}
	var ids []string
	for _, m := range f.Receive().Wait(t, 3) {
		if ids = append(ids, m.ID); m.ID != ours.ID {
			assert.Equal(t, []any{"order.paid", ours.OccurredAt, "application/json", `{"cents":5}`, ""},
				[]any{m.Type, m.OccurredAt, m.ContentType, string(m.Payload), m.Defect})
		}
	}
	assert.ElementsMatch(t, []string{ours.ID, "/shop#binary", "/shop#structured"}, ids)
}
