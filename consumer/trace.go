package consumer

import (
	"cmp"
	"context"

	"github.com/postrider/postrider/internal/telemetry"
)

// traced is timed, within the trace of the command that appended the message.
func (c *Consumer) traced(ctx context.Context, it *item, handler func(context.Context) error) error {
	ctx, done := telemetry.Process(ctx, c.config.Name, it.Message)
	err := c.timed(ctx, handler)
	done(err)
	return err
}

// projectTraced gives each projected message a span as long as the round's projections.
func (r *round) projectTraced(ctx context.Context) (err error) {
	for _, it := range r.applying {
		if len(r.tables) > 0 && telemetry.Carries(it.Message) {
			_, done := telemetry.Process(ctx, r.config.Name, it.Message)
			defer func() { done(cmp.Or(it.failure, err)) }()
		}
	}
	return r.project()
}
