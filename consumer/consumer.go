package consumer

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A Consumer applies messages to a store's database. It is safe for concurrent
// use, and any number of processes may run one with the same name.
type Consumer struct {
	config Config
	*routing
	store *outbox.Store
	db    sqldb.DB
	owner held.Owner
	build build
	log   *slog.Logger

	createdAt time.Time
	// startedAt is set once the consumer has its row in the database.
	startedAt atomic.Pointer[time.Time]
	layouts   rows.Layouts
	waiters   sync.Map // a set of *waiter
	// roundSize adapts so that a round of transactional handlers stays short.
	roundSize        atomic.Int64
	heldDue, gapsDue signal

	mu      sync.Mutex
	stats   Stats
	trouble map[string]error
}

// Stats counts what one Consumer value has committed.
type Stats struct {
	Applied    int64 // handled, or erased
	Ignored    int64 // passed over, but counted in the stream's version
	Duplicates int64 // already in the inbox, or first among its stream's held messages
	Stale      int64 // erased, or at or below the stream's version and no longer in the inbox
	Held       int64 // put aside on arrival, for any reason
	Dead       int64 // made dead letters
	Discarded  int64 // dropped on an operator's word
}

// New checks the configuration and the handlers. It does not touch the database.
func New(store *outbox.Store, config Config) (*Consumer, error) {
	routing, err := newRouting(config.Handlers)
	if err == nil {
		err = config.applyDefaults(routing, store.Dialect())
	}
	if err != nil {
		return nil, ofConsumer(config.Name, err)
	}
	c := &Consumer{config: config, routing: routing, store: store, db: sqldb.Of(store), owner: held.Consumer(config.Name),
		log: config.Logger.With("consumer", config.Name), heldDue: newSignal(), gapsDue: newSignal(), trouble: map[string]error{},
		build: newBuild(config.Revision, routing), createdAt: time.Now()}
	c.roundSize.Store(maxRound)
	if routing.transactional {
		c.roundSize.Store(firstRound)
	}
	return c, nil
}

// Migrate migrates the store, and creates the projections' tables that do not
// exist. A service with migrations of its own can use [Table.DDL] instead.
func (c *Consumer) Migrate(ctx context.Context) error {
	if err := c.store.Migrate(ctx); err != nil {
		return err
	}
	err := c.db.Update(ctx, func(tx *sqldb.Tx) error {
		if err := tx.Lock("migrate"); err != nil {
			return err
		}
		for _, t := range c.tables {
			if _, err := tx.SQL.ExecContext(ctx, t.DDL(tx.Dialect)); err != nil {
				return fmt.Errorf("create table %s: %w", t.Name, err)
			}
		}
		return nil
	})
	return c.named(err)
}

func (c *Consumer) named(err error) error { return ofConsumer(c.config.Name, err) }

func ofConsumer(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("consumer %q: %w", name, err)
}

var errGateChanged = errors.New("it cannot change between gated and Ungated, which could lose or repeat messages; use a new Name")

// register gives the consumer its row, on first use.
func (c *Consumer) register(ctx context.Context) error {
	if c.startedAt.Load() != nil {
		return nil
	}
	var startedAt sql.NullInt64
	err := c.db.Update(ctx, func(tx *sqldb.Tx) error {
		types, _ := json.Marshal(c.known) // strings always encode
		var gated bool
		err := tx.Row(`INSERT INTO postrider.consumers (name, gated, types, started_at) VALUES ($1, $2, $3, $4)
			ON CONFLICT (name) DO UPDATE SET types = $3 RETURNING gated, started_at`,
			c.config.Name, !c.config.Ungated, string(types), c.createdAt.UnixMicro()).Scan(&gated, &startedAt)
		switch {
		case err != nil:
			return err
		case gated == c.config.Ungated:
			return errGateChanged
		}
		if err := c.recheckOpenings(tx); err != nil {
			return err
		}
		return c.registerBuild(tx)
	})
	if err == nil {
		c.startedAt.Store(new(sqldb.Time(startedAt)))
	}
	return err
}

// Stats returns the counts so far.
func (c *Consumer) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats
}

func (c *Consumer) count(more Stats) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.stats
	c.stats = Stats{s.Applied + more.Applied, s.Ignored + more.Ignored, s.Duplicates + more.Duplicates,
		s.Stale + more.Stale, s.Held + more.Held, s.Dead + more.Dead, s.Discarded + more.Discarded}
}

// report logs an outage of some work when it starts, changes or ends.
func (c *Consumer) report(ctx context.Context, work string, err error) {
	if ctx.Err() != nil || errors.Is(err, ErrPaused) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch before := c.trouble[work]; {
	case err != nil && (before == nil || before.Error() != err.Error()):
		c.log.Warn("failing, and will retry", "work", work, "error", err)
	case err == nil && before != nil:
		c.log.Info("recovered", "work", work)
	}
	c.trouble[work] = err
}
