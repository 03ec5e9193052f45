package consumer

import (
	"cmp"
	"errors"
	"log/slog"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/outbox"
)

// Config describes a consumer. Name and Handlers are required.
type Config struct {
	// Name identifies the consumer's inbox, versions and held messages. All
	// processes with one name are one consumer.
	Name string
	// Handlers must handle or ignore every event type that arrives. A message of
	// any other type holds its stream until a build knows the type.
	Handlers []Handler
	// Ungated drops the version gate, for a consumer that sees only some of a
	// stream's events. Each message is still applied once, but as it arrives. A
	// name cannot change between gated and ungated.
	Ungated bool
	// Revision numbers the projections' code, from 1, the default. Raise it with a
	// change that would give old events other rows: the consumer then shows as
	// needing a rebuild, after which builds of lower revisions stop.
	Revision int
	// FillFromHistory makes a new consumer rebuild its tables from the Archive
	// before it takes a message. Transactional handlers do not see that history.
	FillFromHistory bool
	// Start says which messages effects run for. A consumer with effects must set it.
	Start Start

	// MaxAttempts is how often a handler may fail on a message before that
	// becomes a dead letter, 10 by default.
	MaxAttempts int
	// MinBackoff and MaxBackoff bound the doubling wait between attempts, 1 s
	// and 5 min by default.
	MinBackoff, MaxBackoff time.Duration
	// HandlerTimeout bounds one call of a transactional handler or an effect,
	// 30 s by default.
	HandlerTimeout time.Duration
	// Workers is how many transactions may share a large batch: by default 2 for
	// projections on PostgreSQL, and otherwise 1.
	Workers int
	// MaxEffects is how many effects may run at once in a process, 16 by default.
	// A crash repeats at most four times as many.
	MaxEffects int

	// Archive is where missing versions are fetched from. Without one, a gap
	// stays until its messages arrive or an operator skips it.
	Archive outbox.Archive
	// GapGrace is how long a missing version may take before it is fetched, 2 s by default.
	GapGrace time.Duration
	// CompareInterval is how often the archive's stream heads are compared with
	// the versions applied, to find a lost last message. It is 10 min by default.
	CompareInterval time.Duration
	// Streams are those that the consumer should receive. If it is set, the
	// comparison also finds streams of which nothing has arrived.
	Streams outbox.Selection
	// InboxRetention is how long the inbox keeps ids that the gate also guards,
	// 7 days by default. It keeps other ids for good.
	InboxRetention time.Duration

	// Logger defaults to slog.Default. It is given no payloads and no handler's errors.
	Logger *slog.Logger
}

// Start is the point from which a consumer runs its effects. It is judged by
// each message's OccurredAt, and earlier messages are passed over.
type Start struct {
	set, now bool
	at       time.Time
}

// FromBeginning runs effects for all of history.
func FromBeginning() Start { return Start{set: true} }

// FromNow runs effects for what has occurred since the first process to run the
// consumer called [New]. Restarts keep that time.
func FromNow() Start { return Start{set: true, now: true} }

// From runs effects for what occurred at or after t.
func From(t time.Time) Start { return Start{set: !t.IsZero(), at: t} }

func (c *Config) applyDefaults(routing *routing, dialect outbox.Dialect) error {
	workers := 1
	if dialect == outbox.Postgres && !routing.transactional {
		workers = 2
	}
	c.Logger = cmp.Or(c.Logger, slog.Default())
	err := errors.Join(
		held.CheckName(c.Name),
		setting.Default("Revision", &c.Revision, 1),
		setting.Default("MaxAttempts", &c.MaxAttempts, 10),
		setting.Default("MinBackoff", &c.MinBackoff, min(time.Second, cmp.Or(c.MaxBackoff, time.Second))),
		setting.Default("MaxBackoff", &c.MaxBackoff, max(5*time.Minute, c.MinBackoff)),
		setting.Default("HandlerTimeout", &c.HandlerTimeout, 30*time.Second),
		setting.Default("Workers", &c.Workers, workers),
		setting.Default("MaxEffects", &c.MaxEffects, 16),
		setting.Default("GapGrace", &c.GapGrace, 2*time.Second),
		setting.Default("CompareInterval", &c.CompareInterval, 10*time.Minute),
		setting.Default("InboxRetention", &c.InboxRetention, 7*24*time.Hour),
	)
	switch {
	case err != nil:
		return err
	case c.MinBackoff > c.MaxBackoff:
		return errors.New("the MinBackoff is above the MaxBackoff")
	case routing.effects && !c.Start.set:
		return errors.New("it has effects, so Start must say where they begin: FromNow, From or FromBeginning")
	case !routing.effects && c.Start.set:
		return errors.New("it has no effects, so Start would do nothing")
	case c.FillFromHistory && (c.Archive == nil || len(routing.tables) == 0):
		return errors.New("it is to FillFromHistory, which needs an Archive and a projection")
	case c.Ungated && c.Archive != nil:
		return errors.New("it is Ungated and so sees no gaps, which are what an Archive is for")
	case c.Ungated && len(routing.opening) > 0:
		return errors.New("it is Ungated and so cannot tell how a stream begins, which OpensWith needs")
	}
	return nil
}
