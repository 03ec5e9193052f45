package jsonl_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/jsonl"
)

func Example() {
	jsonl.NewSink(os.Stdout).Publish(context.Background(), []outbox.Message{{
		ID: "e1", Stream: outbox.Stream{Tenant: "acme", Type: "ticket", ID: "7"}, Version: 1, Position: 1,
		Type: "ticket.opened.v1", Topic: "ticket", ContentType: "text/plain", Payload: []byte("hello"),
	}})
	// Output:
	// {"id":"e1","tenant":"acme","stream_type":"ticket","stream_id":"7","version":1,"type":"ticket.opened.v1","topic":"ticket","content_type":"text/plain","position":1,"payload":"hello"}
}

var batch = []outbox.Message{{ID: "a", Payload: []byte("two\nlines \x1b[2J")}, {ID: "b", Payload: []byte{0xff, 0}}, {ID: "c", Payload: []byte{}}}

func decode(t *testing.T, text string) (messages []outbox.Message) {
	t.Helper()
	for line := range strings.Lines(text) {
		var m outbox.Message
		require.NoError(t, json.Unmarshal([]byte(line), &m))
		messages = append(messages, m)
	}
	return messages
}

func TestBatchesAreFlushedWholeAndInOrder(t *testing.T) {
	var out bytes.Buffer
	sink := jsonl.NewSink(bufio.NewWriter(&out))
	var want []outbox.Message
	var running sync.WaitGroup
	for range 20 {
		want = append(want, batch...)
		running.Go(func() { assert.Nil(t, sink.Publish(t.Context(), batch)) })
	}
	running.Wait()
	assert.Equal(t, want, decode(t, out.String()))
	assert.NotContains(t, out.String(), "\x1b")
}

// fullOnce takes five bytes of its first write.
type fullOnce struct{ bytes.Buffer }

func (w *fullOnce) Write(p []byte) (int, error) {
	if w.Len() > 0 {
		return w.Buffer.Write(p)
	}
	n, _ := w.Buffer.Write(p[:5])
	return n, errors.New("no space left")
}

func TestAFailedWriteIsAnOutageAndSpoilsNoLaterLine(t *testing.T) {
	var out fullOnce
	sink := jsonl.NewSink(&out)
	results := sink.Publish(t.Context(), batch)
	require.Len(t, results, len(batch))
	assert.True(t, retry.IsOutage(results[0]))
	require.Nil(t, sink.Publish(t.Context(), batch))
	_, afterTornLine, _ := strings.Cut(out.String(), "\n")
	assert.Equal(t, batch, decode(t, afterTornLine))
}

func TestPublishReturnsWhileThePipeIsFull(t *testing.T) {
	reader, writer := io.Pipe()
	defer reader.Close()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = reader.Read(make([]byte, 1))
		cancel()
	}()
	sink := jsonl.NewSink(writer)
	for range 2 {
		assert.ErrorIs(t, sink.Publish(ctx, batch)[0], context.Canceled)
	}
}
