package relay

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/outbox"
)

// A Route sends some of the log's streams to a sink.
type Route struct {
	// Name identifies the route's cursor, lease and held messages.
	Name string
	Sink outbox.Sink
	// Streams selects what is sent. The default is everything.
	Streams outbox.Selection
	// Topic, if set, chooses each message's topic in place of the stored one.
	// An empty result keeps the stored one.
	Topic func(outbox.Message) string
	// StartAtEnd makes a new route pass over what is already committed.
	StartAtEnd bool
	// CrossPruned lets the route go on where retention has deleted messages that
	// it had yet to send. By default it stops there with [outbox.ErrPruned].
	CrossPruned bool
}

// Config holds a relay's settings. The zero value is the defaults.
type Config struct {
	// BatchSize is the most messages in a batch, and BatchBytes ends one once its
	// payloads and headers reach it: by default 2,000 and 4 MiB. If neither is set,
	// both are tripled while the sink takes each full batch within 100 ms.
	BatchSize, BatchBytes int
	// PollInterval is the longest wait between reads of an idle log: by default
	// 1 s where the store listens for appends, and 300 ms otherwise.
	PollInterval time.Duration
	// Lease is how long a route stays with a process that has gone silent, 3 s by default.
	Lease time.Duration
	// MaxBackoff caps the wait between retries, 5 s by default.
	MaxBackoff time.Duration
	// PublishTimeout bounds one call of a sink, 30 s by default.
	PublishTimeout time.Duration
	// DatabaseTimeout is how long the database may leave a statement unanswered,
	// 10 s by default.
	DatabaseTimeout time.Duration
	// ShutdownTimeout is how long a stopping relay waits for the batch in
	// flight before it abandons it, 5 s by default.
	ShutdownTimeout time.Duration
	// Logger defaults to slog.Default.
	Logger *slog.Logger

	batchesGrow bool
}

func (c *Config) applyDefaults() error {
	c.batchesGrow = c.BatchSize == 0 && c.BatchBytes == 0
	err := errors.Join(
		setting.Default("BatchSize", &c.BatchSize, outbox.DefaultBatchSize),
		setting.Default("BatchBytes", &c.BatchBytes, outbox.DefaultBatchBytes),
		setting.Default("PollInterval", &c.PollInterval, 0),
		setting.Default("Lease", &c.Lease, 3*time.Second),
		setting.Default("MaxBackoff", &c.MaxBackoff, 5*time.Second),
		setting.Default("PublishTimeout", &c.PublishTimeout, 30*time.Second),
		setting.Default("DatabaseTimeout", &c.DatabaseTimeout, 10*time.Second),
		setting.Default("ShutdownTimeout", &c.ShutdownTimeout, 5*time.Second),
	)
	if err == nil && c.Lease < 100*time.Millisecond {
		return fmt.Errorf("the Lease of %s is below the least, 100ms", c.Lease)
	}
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return err
}
