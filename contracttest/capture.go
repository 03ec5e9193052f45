package contracttest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// Capture runs commands and returns the messages that were committed meanwhile,
// as the relay would read them. The test ends if commands returns an error.
func Capture(t testing.TB, store *outbox.Store, commands func() error) []outbox.Message {
	t.Helper()
	reader := store.NewReader(outbox.Cursor{}, outbox.ReaderConfig{})
	defer reader.Close()
	if _, err := readToEnd(t.Context(), reader); err != nil {
		t.Fatalf("contracttest: %v", err)
	}
	if err := commands(); err != nil {
		t.Fatalf("contracttest: the commands failed: %v", err)
	}
	messages, err := readToEnd(t.Context(), reader)
	if err != nil {
		t.Fatalf("contracttest: %v", err)
	}
	return messages
}

func readToEnd(ctx context.Context, reader *outbox.Reader) (messages []outbox.Message, err error) {
	for {
		batch, err := reader.Next(ctx)
		if messages = append(messages, batch.Messages...); err != nil || !batch.Full {
			return messages, err
		}
	}
}

// Expect fails the test unless the messages are of exactly these event types,
// in this order.
func Expect(t testing.TB, messages []outbox.Message, types ...string) {
	t.Helper()
	got := make([]string, len(messages))
	for i, m := range messages {
		got[i] = m.Type
	}
	i := 0
	for i < len(got) && i < len(types) && got[i] == types[i] {
		i++
	}
	var cause string
	switch {
	case slices.Equal(got, types):
		return
	case i == len(got) || i < len(types) && slices.Equal(got[i:], types[i+1:]):
		cause = fmt.Sprintf("event %d, %q, was not appended", i+1, types[i])
	case i == len(types):
		cause = fmt.Sprintf("event %d, %q, was not expected", i+1, got[i])
	default:
		cause = fmt.Sprintf("event %d is %q, not %q", i+1, got[i], types[i])
	}
	t.Errorf("contracttest: %s\nexpected %q\nappended %q", cause, types, got)
}

// ExpectNone fails the test if there are any messages.
func ExpectNone(t testing.TB, messages []outbox.Message) {
	t.Helper()
	Expect(t, messages)
}

// Deliver passes messages through the wire encoding into a consumer, or any
// other sink, as one batch. The test ends unless it accepts them all. A consumer
// also accepts what it holds, so use [Bind] or a [Matrix] to learn of that.
func Deliver(t testing.TB, sink outbox.Sink, messages ...outbox.Message) {
	t.Helper()
	if err := publish(t.Context(), sink, messages); err != nil {
		t.Fatalf("contracttest: %v", err)
	}
}

func publish(ctx context.Context, sink outbox.Sink, messages []outbox.Message) error {
	batch := make([]outbox.Message, len(messages))
	for i, m := range messages {
		batch[i] = overWire(m)
	}
	for i, err := range sink.Publish(ctx, batch) {
		if err != nil {
			return fmt.Errorf("%s was not accepted: %w", label(messages[i]), err)
		}
	}
	return nil
}

// overWire returns m as it would come out of a broker whose headers are text,
// which is the narrowest kind.
func overWire(m outbox.Message) outbox.Message {
	headers := map[string]string{}
	wire.HTTP.Encode(&m, func(name, value string) { headers[name] = value })
	return wire.Decode(m.Topic, maps.All(headers), slices.Clone(m.Payload))
}

func label(m outbox.Message) string {
	switch {
	case m.Imported:
		return fmt.Sprintf("an old sample of %q", m.Type)
	case m.HasStream():
		return fmt.Sprintf("event %q (version %d of %q)", m.Type, m.Version, m.Stream)
	}
	return fmt.Sprintf("event %q (id %q)", m.Type, m.ID)
}
