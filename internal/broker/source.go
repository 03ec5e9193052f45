package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/retry"
)

// A source's batch ends once it has this many messages, or bytes.
const (
	BatchSize  = 2000
	BatchBytes = 8 << 20
)

// Subscription checks a source's group and topics, and returns the distinct topics.
func Subscription(group string, topics []string, checkTopic func(string) error) ([]string, error) {
	if group == "" || len(group) > 255 {
		return nil, errors.New("the Group must have 1 to 255 bytes")
	}
	if len(topics) == 0 {
		return nil, errors.New("the list of Topics is empty")
	}
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return nil, fmt.Errorf("in Topics: %w", err)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(topics))), nil
}

// Serve runs one session of a source after another until ctx ends. A session's
// life outlasts ctx by a moment, in which it can send its last acknowledgements.
func Serve(ctx context.Context, logger *slog.Logger, session func(life context.Context) error) {
	for failures := 1; ctx.Err() == nil; failures++ {
		life, cut := context.WithCancel(context.Background())
		forget := context.AfterFunc(ctx, func() { time.AfterFunc(goodbye, cut) })
		began := time.Now()
		err := session(life)
		forget()
		cut()
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > time.Minute {
			failures = 1
		}
		logger.Warn("cannot read from the broker; retrying", "error", err)
		retry.Sleep(ctx, retry.Outage.Delay(failures, err))
	}
}
