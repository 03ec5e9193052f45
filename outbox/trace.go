package outbox

import (
	"context"
	"maps"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// withTrace adds ctx's W3C trace context to a copy of headers, so that relays and
// handlers continue the command's trace. It yields to a traceparent that the
// caller set, and to the limit on headers.
func withTrace(ctx context.Context, headers map[string]string) map[string]string {
	if !trace.SpanContextFromContext(ctx).IsValid() || headers["traceparent"] != "" {
		return headers
	}
	traced := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, traced)
	if maps.Copy(traced, headers); checkHeaders(traced) != nil {
		return headers
	}
	return traced
}
