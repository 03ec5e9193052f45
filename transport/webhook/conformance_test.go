package webhook_test

import (
	"context"
	"net"
	"net/http"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/webhook"
)

func TestConformance(t *testing.T) {
	r := &receiver{sinks: map[string]outbox.Sink{}}
	transporttest.Run(t, transporttest.Transport{
		SinkOnly: true,
		Server: func(t *testing.T) transporttest.Server {
			e := &endpoint{address: "127.0.0.1:0", handler: r}
			require.NoError(t, e.Start())
			t.Cleanup(e.Stop)
			return e
		},
		Sink: func(url string) (outbox.Sink, error) {
			return webhook.NewSink(url+"#secret="+secret, webhook.SinkConfig{})
		},
		Source: func(_, _ string, topics []string) (outbox.Source, error) { return subscription{r, topics[0]}, nil },
	})
}

// decode reads a request as a receiver would, less the headers that the client adds.
func decode(r *http.Request, body []byte) outbox.Message {
	header := r.Header.Clone()
	for _, name := range []string{"Webhook-Id", "Webhook-Timestamp", "Webhook-Signature", "User-Agent", "Content-Length", "Authorization", "X-Api-Key"} {
		header.Del(name)
	}
	m := wire.Decode("", func(yield func(name, value string) bool) {
		for name := range header {
			if !yield(name, header.Get(name)) {
				return
			}
		}
	}, body)
	for name := range m.Headers {
		if respelled := http.CanonicalHeaderKey(name); respelled != name && header.Values(name) != nil {
			delete(m.Headers, respelled)
		}
	}
	return m
}

// A receiver passes each verified request to the sink of its topic.
type receiver struct {
	mu    sync.Mutex
	sinks map[string]outbox.Sink
}

func (rc *receiver) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := verify(secret, r)
	m := decode(r, body)
	rc.mu.Lock()
	defer rc.mu.Unlock()
	if sink := rc.sinks[m.Topic]; err != nil || sink == nil || sink.Publish(r.Context(), []outbox.Message{m}) != nil {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}

type subscription struct {
	*receiver
	topic string
}

func (s subscription) Deliver(ctx context.Context, sink outbox.Sink) error {
	s.mu.Lock()
	s.sinks[s.topic] = sink
	s.mu.Unlock()
	<-ctx.Done()
	return nil
}

// An endpoint is a server that comes back on the same port.
type endpoint struct {
	address string
	handler http.Handler
	server  *http.Server
}

func (e *endpoint) URL() string { return "http://" + e.address }

func (e *endpoint) Stop() { _ = e.server.Close() }

func (e *endpoint) Start() error {
	listener, err := net.Listen("tcp", e.address)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: e.handler}
	e.address, e.server = listener.Addr().String(), server
	go func() { _ = server.Serve(listener) }()
	return nil
}
