package telemetry_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/telemetry"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/transport/sqltopic"
)

var (
	spans   = tracetest.NewInMemoryExporter()
	metrics = metric.NewManualReader(metric.WithTemporalitySelector(metric.DeltaTemporalitySelector))
	stream  = outbox.Stream{Type: "order", ID: "1"}
)

func TestMain(m *testing.M) {
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans)))
	otel.SetMeterProvider(metric.NewMeterProvider(metric.WithReader(metrics)))
	testdb.Main(m)
}

type placed struct{}

func (placed) EventType() string { return "order.placed" }

func appendIn(ctx context.Context, t *testing.T, store *outbox.Store, events ...outbox.Event) {
	tx, err := store.DB().Begin()
	require.NoError(t, err)
	_, err = store.Append(ctx, tx, stream, outbox.AnyVersion, events...)
	require.NoError(t, err)
	require.NoError(t, tx.Commit())
}

func TestATraceContinuesThroughTheBrokerIntoEveryKindOfHandler(t *testing.T) {
	spans.Reset()
	url := testdb.PostgresURL(t)
	store := testdb.Open(t, url)
	ctx, command := otel.Tracer("test").Start(t.Context(), "place order")
	appendIn(ctx, t, store, placed{})
	appendIn(t.Context(), t, store, placed{})

	sink, err := sqltopic.NewSink(url)
	require.NoError(t, err)
	defer sink.Close()
	r, err := relay.New(store, relay.Config{}, relay.Route{Name: "main", Sink: sink})
	require.NoError(t, err)
	require.NoError(t, r.Drain(t.Context()))

	inHandler := func(ctx context.Context, m outbox.Message) error {
		assert.Equal(t, m.Version == 1, trace.SpanContextFromContext(ctx).TraceID() == command.SpanContext().TraceID())
		return nil
	}
	type row struct {
		ID string `db:"id" postrider:"stream"`
	}
	for _, config := range []consumer.Config{
		{Name: "projection", Handlers: []consumer.Handler{consumer.StreamTable[row]("orders", "order").Project(func(*row, outbox.Message, placed) error { return nil })}},
		{Name: "transactional", Handlers: []consumer.Handler{consumer.Handle(func(ctx context.Context, _ *consumer.Tx, m outbox.Message, _ placed) error { return inHandler(ctx, m) })}},
		{Name: "effect", Start: consumer.FromBeginning(), Handlers: []consumer.Handler{consumer.Effect(func(ctx context.Context, _ string, m outbox.Message, _ placed) error { return inHandler(ctx, m) })}},
	} {
		c, err := consumer.New(store, config)
		require.NoError(t, err)
		require.NoError(t, c.Migrate(t.Context()))
		source, err := sqltopic.NewSource(url, sqltopic.SourceConfig{Group: config.Name, Topics: []string{"order"}})
		require.NoError(t, err)
		stop := testdb.Background(t, func(ctx context.Context) error { return c.Run(ctx, source) })
		require.NoError(t, c.WaitFor(t.Context(), stream, 2))
		stop()
	}

	var seen []string
	for _, span := range spans.GetSpans() {
		assert.Equal(t, command.SpanContext().SpanID(), span.Parent.SpanID())
		seen = append(seen, span.Name+" in "+span.Attributes[1].Value.AsString())
	}
	assert.Equal(t, []string{"send order in main", "process order in projection", "process order in transactional", "process order in effect"}, seen)
}

func TestAppendYieldsToTheCallersHeaders(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	ctx, _ := otel.Tracer("test").Start(t.Context(), "command")
	own := map[string]string{"traceparent": "mine"}
	full := map[string]string{"h": strings.Repeat("x", outbox.MaxHeaderBytes-1)}
	plain := map[string]string{"a": "b"}
	appendIn(ctx, t, store, outbox.Raw{Type: "t", Headers: own}, outbox.Raw{Type: "t", Headers: full}, outbox.Raw{Type: "t", Headers: plain})
	stored := testdb.ReadAll(t, store)
	assert.Equal(t, own, stored[0].Headers)
	assert.Equal(t, full, stored[1].Headers)
	assert.Len(t, stored[2].Headers, 2)
	assert.Len(t, plain, 1, "the caller's map is not changed")
}

func TestSendsAreCountedByClassOfFailure(t *testing.T) {
	var collected metricdata.ResourceMetrics
	require.NoError(t, metrics.Collect(t.Context(), &collected))
	failed := errors.New("text that must not become a label")
	telemetry.Send(t.Context(), "main", make([]outbox.Message, 5))([]error{nil, nil, failed, outbox.Permanent(failed), outbox.Unavailable(failed, 0)})
	require.NoError(t, metrics.Collect(t.Context(), &collected))
	counts := map[string]int64{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if m.Name == "messaging.client.sent.messages" {
			for _, point := range m.Data.(metricdata.Sum[int64]).DataPoints {
				class, _ := point.Attributes.Value("error.type")
				counts[class.AsString()] = point.Value
			}
		}
	}
	assert.Equal(t, map[string]int64{"": 2, "failed": 1, "permanent": 1, "unavailable": 1}, counts)
}

func TestAMessageWithNoTraceAllocatesNothing(t *testing.T) {
	m, ctx := &outbox.Message{Headers: map[string]string{"a": "b"}}, t.Context()
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		_, done := telemetry.Process(ctx, "billing", m)
		done(nil)
	}))
}
