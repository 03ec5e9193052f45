// Package telemetry makes the spans and metrics of relays and consumers, by
// OpenTelemetry's messaging conventions. It uses only the API and the global
// providers. A message that carries no trace costs one map lookup.
package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

// Scope names our tracer and meter.
const Scope = "github.com/postrider/postrider"

// The attributes that name a route or a consumer on metrics and spans.
const (
	routeKey    = attribute.Key("route")
	consumerKey = attribute.Key("messaging.consumer.group.name")
)

var system = attribute.String("messaging.system", "postrider")

// An operation is the instruments of one kind of call to a sink.
type operation struct {
	name     attribute.KeyValue
	messages metric.Int64Counter
	duration metric.Float64Histogram
}

var (
	sending    = newOperation("send", "messaging.client.sent.messages", "messaging.client.operation.duration")
	processing = newOperation("process", "messaging.client.consumed.messages", "messaging.process.duration")
)

func newOperation(name, counter, histogram string) operation {
	meter := otel.Meter(Scope)
	o := operation{name: attribute.String("messaging.operation.name", name)}
	// These fail only for a malformed name.
	o.messages, _ = meter.Int64Counter(counter, metric.WithUnit("{message}"), metric.WithDescription("Messages that it tried to "+name+"."))
	o.duration, _ = meter.Float64Histogram(histogram, metric.WithUnit("s"), metric.WithDescription("Time to "+name+" one batch."),
		metric.WithExplicitBucketBoundaries(.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30))
	return o
}

// measure has no attribute that grows with the data: a topic may hold a tenant's name.
func (o operation) measure(ctx context.Context, owner attribute.KeyValue, size int) func(results []error) {
	start := time.Now()
	return func(results []error) {
		common := metric.WithAttributes(system, o.name, owner)
		o.duration.Record(ctx, time.Since(start).Seconds(), common)
		failed := map[string]int64{}
		for _, err := range results {
			if err != nil {
				failed[class(err)]++
				size--
			}
		}
		o.messages.Add(ctx, int64(size), common)
		for class, n := range failed {
			o.messages.Add(ctx, n, common, metric.WithAttributes(attribute.String("error.type", class)))
		}
	}
}

func class(err error) string {
	switch {
	case outbox.IsPermanent(err):
		return "permanent"
	case retry.IsOutage(err):
		return "unavailable"
	}
	return "failed"
}

// Send measures a route's call to its sink, with a span for each message that
// carries a trace. Call done with the sink's results.
func Send(ctx context.Context, route string, batch []outbox.Message) (done func(results []error)) {
	measured := sending.measure(ctx, routeKey.String(route), len(batch))
	spans := map[int]trace.Span{}
	for i := range batch {
		if _, span := start(ctx, "send", trace.SpanKindClient, routeKey.String(route), &batch[i]); span != nil && span.IsRecording() {
			spans[i] = span
		}
	}
	return func(results []error) {
		measured(results)
		for i, span := range spans {
			var err error
			if i < len(results) {
				err = results[i]
			}
			end(span, err)
		}
	}
}

// Consume measures a consumer's work on a batch. Call done with its results.
func Consume(ctx context.Context, consumer string, size int) (done func(results []error)) {
	return processing.measure(ctx, consumerKey.String(consumer), size)
}

// Process returns the context for a handler, which continues the trace of the
// command that appended m. Call done with the handler's error.
func Process(ctx context.Context, consumer string, m *outbox.Message) (_ context.Context, done func(error)) {
	ctx, span := start(ctx, "process", trace.SpanKindConsumer, consumerKey.String(consumer), m)
	if span == nil {
		return ctx, func(error) {}
	}
	return ctx, func(err error) { end(span, err) }
}

// Carries reports whether m has a trace to continue.
func Carries(m *outbox.Message) bool { return m.Headers["traceparent"] != "" }

// start returns a nil span for a message that carries no trace.
func start(ctx context.Context, operation string, kind trace.SpanKind, owner attribute.KeyValue, m *outbox.Message) (context.Context, trace.Span) {
	if !Carries(m) {
		return ctx, nil
	}
	ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier(m.Headers))
	return otel.Tracer(Scope).Start(ctx, operation+" "+m.Topic, trace.WithSpanKind(kind), trace.WithAttributes(system, owner,
		attribute.String("messaging.operation.name", operation), attribute.String("messaging.operation.type", operation),
		attribute.String("messaging.destination.name", m.Topic), attribute.String("messaging.message.id", m.ID),
		attribute.String("cloudevents.event_type", m.Type)))
}

// end gives only the error's class, since its text may quote the payload.
func end(span trace.Span, err error) {
	if err != nil {
		span.SetAttributes(attribute.String("error.type", class(err)))
		span.SetStatus(codes.Error, class(err))
	}
	span.End()
}
