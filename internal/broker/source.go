package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

// SourceConfig says what a source reads.
type SourceConfig struct {
	// Group names the reader, whose members share the work. Required.
	Group string
	// Topics needs at least one topic.
	Topics []string
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// Checked returns c with distinct topics, and a logger that names the transport and the group.
func (c SourceConfig) Checked(transport string, checkTopic func(string) error) (SourceConfig, error) {
	if c.Group == "" || len(c.Group) > 255 {
		return c, fmt.Errorf("%s: the Group must have 1 to 255 bytes", transport)
	}
	if len(c.Topics) == 0 {
		return c, fmt.Errorf("%s: the list of Topics is empty", transport)
	}
	for _, topic := range c.Topics {
		if err := checkTopic(topic); err != nil {
			return c, fmt.Errorf("%s: in Topics: %w", transport, err)
		}
	}
	c.Topics = slices.Compact(slices.Sorted(slices.Values(c.Topics)))
	c.Logger = cmp.Or(c.Logger, slog.Default()).With("transport", transport, "group", c.Group)
	return c, nil
}

// NotEmpty is the check of a topic where any other name can be one.
func NotEmpty(topic string) error {
	if topic == "" {
		return errors.New("a topic is empty")
	}
	return nil
}

// A Session connects, and feeds sink until ctx ends or the connection fails. Its
// life outlasts ctx by a moment, in which it can send its last acknowledgements.
type Session func(ctx, life context.Context, config SourceConfig, sink outbox.Sink) error

type source struct {
	config  SourceConfig
	session Session
}

// NewSource returns a source that runs one session after another.
func NewSource(transport string, config SourceConfig, checkTopic func(string) error, session Session) (outbox.Source, error) {
	config, err := config.Checked(transport, checkTopic)
	if err != nil {
		return nil, err
	}
	return source{config, session}, nil
}

func (s source) Deliver(ctx context.Context, sink outbox.Sink) error {
	for failures := 1; ctx.Err() == nil; failures++ {
		worked, err := s.runSession(ctx, sink)
		if ctx.Err() != nil {
			break
		}
		if worked {
			failures = 1
		}
		s.config.Logger.Warn("cannot read from the broker; retrying", "error", err)
		retry.Sleep(ctx, retry.Outage.Delay(failures, err))
	}
	return nil
}

// runSession reports whether the session got messages, or lasted longer than any wait between two.
func (s source) runSession(ctx context.Context, sink outbox.Sink) (worked bool, err error) {
	life, cut := context.WithCancel(context.Background())
	defer cut()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(goodbye, cut) })()
	var received atomic.Bool
	began := time.Now()
	err = s.session(ctx, life, s.config, outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		received.Store(true)
		return sink.Publish(ctx, batch)
	}))
	return received.Load() || time.Since(began) > retry.Outage.Max, err
}
