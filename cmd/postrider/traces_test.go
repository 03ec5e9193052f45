package main

import (
	"encoding/hex"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/postrider/postrider/internal/testdb"
)

const traceID, commandSpanID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"

// drainTraced relays a message with a trace and one without, and exports to a collector.
func drainTraced(t *testing.T, collector http.HandlerFunc) *process {
	server := httptest.NewServer(collector)
	defer server.Close()
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.URL)
	db, traced := testdb.SQLiteURL(t), event("traced")
	traced.Headers, traced.Payload = map[string]string{"traceparent": "00-" + traceID + "-" + commandSpanID + "-01"}, []byte(`"private"`)
	testdb.Append(t, testdb.Open(t, db), order("1"), traced, event("untraced"))
	p := start(t, "relay", "--db", db, "--to=stdout", "--drain")
	require.Zero(t, p.wait())
	require.Len(t, p.sent(), 2)
	return p
}

func TestTheRelayExportsItsSpansBeforeItExits(t *testing.T) {
	t.Setenv("OTEL_EXPORTER_OTLP_HEADERS", "api-key=secret")
	for variable, service := range map[string]string{"": "postrider", "orders-relay": "orders-relay"} {
		t.Setenv("OTEL_SERVICE_NAME", variable)
		var received output
		drainTraced(t, func(_ http.ResponseWriter, r *http.Request) {
			assert.Equal(t, "POST /v1/traces secret", r.Method+" "+r.URL.Path+" "+r.Header.Get("Api-Key"))
			_, _ = io.Copy(&received, r.Body)
		})
		assert.NotContains(t, received.String(), "private")
		var data tracepb.TracesData // which is encoded as the request is
		require.NoError(t, proto.Unmarshal([]byte(received.String()), &data))
		require.Len(t, data.ResourceSpans, 1)
		assert.Equal(t, service, data.ResourceSpans[0].Resource.Attributes[0].Value.GetStringValue())
		spans := data.ResourceSpans[0].ScopeSpans[0].Spans
		require.Len(t, spans, 1)
		assert.Equal(t, []string{"send order", traceID, commandSpanID},
			[]string{spans[0].Name, hex.EncodeToString(spans[0].TraceId), hex.EncodeToString(spans[0].ParentSpanId)})
	}
}

func TestAFailingCollectorIsLoggedAndStopsNothing(t *testing.T) {
	for name, collector := range map[string]http.HandlerFunc{
		"refusing": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) },
		"silent": func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body) // only then does the server notice the client leave
			<-r.Context().Done()
		},
	} {
		assert.Contains(t, drainTraced(t, collector).stderr.String(), "telemetry failed", name)
	}
}
