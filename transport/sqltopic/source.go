package sqltopic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/outbox"
)

// patience is how long a source waits on a silent server, and how long a member
// that has frozen keeps its turn.
const patience = 10 * time.Second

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
	err := errors.Join(setting.Default("BatchSize", &config.BatchSize, broker.BatchSize),
		setting.Default("BatchBytes", &config.BatchBytes, broker.BatchBytes),
		setting.Default("PollInterval", &config.PollInterval, 250*time.Millisecond))
	if err == nil {
		config.Topics, err = broker.Subscription(config.Group, config.Topics, broker.NotEmpty)
	}
	if err != nil {
		return nil, fmt.Errorf("sqltopic: %w", err)
	}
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
	db = db.WithTimeout(patience)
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
