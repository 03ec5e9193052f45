package sqltopic

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/lib/pq"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// patience is how long a source waits on a silent server, and how long a member
// that has frozen keeps its turn.
const patience = 10 * time.Second

// Just after a message, the wait between looks doubles from firstWait to lastWait.
const firstWait, lastWait = 4 * time.Millisecond, 128 * time.Millisecond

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
	// PollInterval is the time between an idle source's looks at its topics,
	// 250 ms by default. It looks sooner just after a message, and at once
	// when a [Sink] has published, unless the URL is that of a transaction pooler.
	PollInterval time.Duration
	// Logger is slog.Default() by default.
	Logger *slog.Logger
}

type source struct {
	databaseURL string
	config      SourceConfig
}

// NewSource returns a source on "postgres://…", which keeps its group's place in
// the table postrider_topic_offsets. It has connections only while it delivers.
func NewSource(databaseURL string, config SourceConfig) (outbox.Source, error) {
	err := errors.Join(setting.Default("BatchSize", &config.BatchSize, broker.BatchSize),
		setting.Default("BatchBytes", &config.BatchBytes, broker.BatchBytes),
		setting.Default("PollInterval", &config.PollInterval, 250*time.Millisecond))
	if err != nil {
		return nil, fmt.Errorf("sqltopic: %w", err)
	}
	checked, err := broker.SourceConfig{Group: config.Group, Topics: config.Topics, Logger: config.Logger}.Checked("sqltopic", broker.NotEmpty)
	if err != nil {
		return nil, err
	}
	config.Topics, config.Logger = checked.Topics, checked.Logger
	db, err := open(databaseURL)
	if err != nil {
		return nil, err
	}
	return &source{databaseURL: databaseURL, config: config}, db.Pool.Close()
}

// Deliver feeds sink until ctx ends, from all topics at once.
func (s *source) Deliver(ctx context.Context, sink outbox.Sink) error {
	db, err := open(s.databaseURL)
	if err != nil {
		return err
	}
	defer db.Pool.Close()
	db = db.WithTimeout(patience)
	var running sync.WaitGroup
	readers := map[string]*reader{}
	for _, topic := range s.config.Topics {
		r := &reader{SourceConfig: s.config, db: db, topic: topic, woken: make(chan struct{}, 1)}
		readers[WatermillTopic(topic)] = r
		running.Go(func() { r.follow(ctx, sink) })
	}
	go listen(ctx, s.databaseURL, readers) // nothing waits for it; if it fails, poll wakes them
	s.poll(ctx, db, readers)
	running.Wait()
	return nil
}

// poll wakes each reader that may have something to read. It asks about all
// topics in one statement, so that more of them mean neither more queries nor longer waits.
func (s *source) poll(ctx context.Context, db sqldb.DB, readers map[string]*reader) {
	args, ends := []any{s.config.Group}, []string{}
	for _, topic := range s.config.Topics {
		args = append(args, topic)
		ends = append(ends, fmt.Sprintf(`($%d, (SELECT max("offset") FROM %s))`, len(args), table(topic)))
	}
	query := `SELECT topic FROM postrider_topic_offsets JOIN (VALUES ` + strings.Join(ends, ", ") + `) ends (topic, last) USING (topic)
		WHERE consumer_group = $1 AND holes = '[]' AND highest >= coalesce(last, 0)`
	for retry.Sleep(ctx, s.config.PollInterval) {
		var finished []string
		// After an error the readers look for themselves, and report or repair what they meet.
		_ = db.View(ctx, func(tx *sqldb.Tx) (err error) {
			finished, err = tx.Column[string](query, args...)
			return err
		})
		for _, r := range readers {
			if !slices.Contains(finished, r.topic) {
				r.wake()
			}
		}
	}
}

// listen wakes the reader of each topic that a sink has written to, and all of them after a reconnection.
func listen(ctx context.Context, databaseURL string, readers map[string]*reader) {
	_, rest, _ := strings.Cut(strings.TrimSpace(databaseURL), ":") // lib/pq knows the scheme only in lower case
	listener := pq.NewListener(sqldb.WithLocalSSLMode("postgres:"+rest), retry.Outage.Min, retry.Outage.Max, nil)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	go func() { _ = listener.Listen(wakeChannel) }() // it has no time-out
	for notification := range listener.Notify {
		for topic, r := range readers {
			if notification == nil || notification.Extra == topic {
				r.wake()
			}
		}
	}
}

func (r *reader) wake() {
	select {
	case r.woken <- struct{}{}:
	default:
	}
}

func (r *reader) follow(ctx context.Context, sink outbox.Sink) {
	for failures, wait := 0, firstWait; ctx.Err() == nil; {
		delivered, err := r.deliverBatch(ctx, sink)
		switch {
		case ctx.Err() != nil:
		case err != nil:
			failures++
			r.Logger.Warn("reading the topic failed; trying again", "topic", r.topic, "error", err)
			retry.Sleep(ctx, retry.Outage.Delay(failures, err))
		case delivered:
			failures, wait = 0, firstWait
		default:
			failures = 0
			var next <-chan time.Time
			if wait <= min(lastWait, r.PollInterval) {
				next, wait = time.After(wait), 2*wait
			}
			select {
			case <-next:
			case <-r.woken:
			case <-ctx.Done():
			}
		}
	}
}
