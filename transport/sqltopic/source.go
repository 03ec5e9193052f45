package sqltopic

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

// SourceConfig holds a source's settings.
type SourceConfig struct {
	// Group names the reader, and is required. A new group starts at the beginning.
	// Processes of one group take turns at each topic, a batch at a time.
	Group string
	// Topics are the topics to read. At least one is required.
	Topics []string
	// BatchSize bounds a batch in messages, 2,000 by default.
	BatchSize int
	// BatchBytes ends a batch once its payloads reach this size, 8 MiB by default.
	BatchBytes int
	// PollInterval is the longest wait between looks at an idle topic, 250 ms by
	// default. The wait is shorter just after a message.
	PollInterval time.Duration
	// Logger is slog.Default() by default.
	Logger *slog.Logger
}

// A Source feeds a sink from topics' tables. It keeps each group's place in the
// table postrider_topic_offsets.
type Source struct {
	databaseURL string
	config      SourceConfig
}

// NewSource returns a source on "postgres://…". It has connections only while it delivers.
func NewSource(databaseURL string, config SourceConfig) (*Source, error) {
	switch {
	case config.Group == "":
		return nil, errors.New("sqltopic: Group is empty")
	case len(config.Topics) == 0 || slices.Contains(config.Topics, ""):
		return nil, errors.New("sqltopic: Topics needs at least one topic, and no empty one")
	case config.BatchSize < 0:
		return nil, errors.New("sqltopic: BatchSize is negative")
	case config.BatchBytes < 0:
		return nil, errors.New("sqltopic: BatchBytes is negative")
	case config.PollInterval < 0:
		return nil, errors.New("sqltopic: PollInterval is negative")
	}
	config.Topics = slices.Compact(slices.Sorted(slices.Values(config.Topics)))
	config.BatchSize = cmp.Or(config.BatchSize, 2000)
	config.BatchBytes = cmp.Or(config.BatchBytes, 8<<20)
	config.PollInterval = cmp.Or(config.PollInterval, 250*time.Millisecond)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	db, err := open(databaseURL)
	if err != nil {
		return nil, err
	}
	return &Source{databaseURL: databaseURL, config: config}, db.Pool.Close()
}

// Deliver feeds sink until ctx ends, from all topics at once.
func (s *Source) Deliver(ctx context.Context, sink outbox.Sink) error {
	db, err := open(s.databaseURL)
	if err != nil {
		return err
	}
	defer db.Pool.Close()
	var running sync.WaitGroup
	for _, topic := range s.config.Topics {
		running.Go(func() { s.follow(ctx, &reader{SourceConfig: s.config, db: db, topic: topic}, sink) })
	}
	running.Wait()
	return nil
}

func (s *Source) follow(ctx context.Context, r *reader, sink outbox.Sink) {
	idle := retry.Backoff{Min: 4 * time.Millisecond, Max: s.config.PollInterval}
	for failures, misses := 0, 0; ctx.Err() == nil; {
		delivered, err := r.deliverBatch(ctx, sink)
		switch {
		case ctx.Err() != nil:
		case err != nil:
			failures++
			s.config.Logger.Warn("reading the topic failed; trying again", "topic", r.topic, "group", r.Group, "error", err)
			retry.Sleep(ctx, retry.Outage.Delay(failures, err))
		case delivered:
			failures, misses = 0, 0
		default:
			failures, misses = 0, misses+1
			retry.Sleep(ctx, idle.Delay(misses, nil))
		}
	}
}
