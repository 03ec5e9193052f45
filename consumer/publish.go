package consumer

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/telemetry"
	"github.com/postrider/postrider/outbox"
)

const (
	// A round is one transaction.
	maxRound   = outbox.DefaultBatchSize
	firstRound = 16
	roundTime  = time.Second
	// minShare is the least part of a batch that is worth a worker.
	minShare = 200
)

// KeepsOrder implements [outbox.OrderedSink].
func (c *Consumer) KeepsOrder() bool { return true }

// Publish implements [outbox.Sink]. It accepts a message once that is applied or
// durably held, and never rejects one: its only failure is to be unavailable.
//
// If ctx is cancelled it rolls back at once. If ctx only passes its deadline it
// finishes the transaction in hand, so that slow handlers still make progress.
func (c *Consumer) Publish(ctx context.Context, batch []outbox.Message) (results []error) {
	if len(batch) == 0 {
		return nil
	}
	measured := telemetry.Consume(ctx, c.config.Name, len(batch))
	defer func() { measured(results) }()
	items := newItems(batch)
	err := c.accept(ctx, items)
	c.report(ctx, "apply", err)
	if err == nil {
		return nil
	}
	results = outbox.FailAll(len(batch), outbox.Unavailable(c.named(err), 0))
	for i, it := range items {
		if it.settled {
			results[i] = nil
		}
	}
	return results
}

// accept settles new items, and then what was held behind them.
func (c *Consumer) accept(ctx context.Context, items []*item) error {
	woken, err := c.settleAll(ctx, inVersionOrder(items))
	for failed := err; failed == nil && len(woken) > 0 && !c.effects; {
		woken, failed = c.release(ctx, woken) // should this fail, they are due anyway
	}
	return err
}

// settleAll applies or holds items, and returns the lanes whose heads became due.
func (c *Consumer) settleAll(ctx context.Context, items []*item) (woken []string, err error) {
	if err := cmp.Or(ctx.Err(), c.register(ctx)); err != nil {
		return nil, err
	}
	work, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.Canceled) {
			cancel()
		}
	})()

	var mu sync.Mutex
	var workers sync.WaitGroup
	for _, share := range c.share(items) {
		workers.Go(func() {
			lanes, failed := c.settleShare(work, share, ctx.Err)
			mu.Lock()
			defer mu.Unlock()
			woken, err = append(woken, lanes...), cmp.Or(err, failed)
		})
	}
	workers.Wait()
	slices.Sort(woken)
	return slices.Compact(woken), err
}

var shareSeed = maphash.MakeSeed()

// share splits items among the workers, keeping each stream with one.
func (c *Consumer) share(items []*item) [][]*item {
	n := min(c.config.Workers, len(items)/minShare)
	if n < 2 {
		return [][]*item{items}
	}
	shares := make([][]*item, n)
	for _, it := range items {
		i := maphash.String(shareSeed, it.laneKey) % uint64(n)
		shares[i] = append(shares[i], it)
	}
	return shares
}

func (c *Consumer) settleShare(ctx context.Context, items []*item, expired func() error) (woken []string, err error) {
	for len(items) > 0 && err == nil {
		size := min(len(items), int(c.roundSize.Load()))
		began := time.Now()
		err = c.isolate(ctx, items[:size], func(r *round) { woken = append(woken, r.woken...) })
		if c.transactional && err == nil {
			perItem := time.Since(began)/time.Duration(size) + 1
			c.roundSize.Store(min(max(int64(roundTime/perItem), 1), 4*c.roundSize.Load(), maxRound))
		}
		if items = items[size:]; len(items) > 0 {
			err = cmp.Or(err, expired())
		}
	}
	return woken, err
}

// errBlamed ends a round in which a message failed. The failure stays with the
// message, so the next round holds it without running its handlers again.
var errBlamed = errors.New("a message failed")

// badData is a failure that some message caused, though it is not known which.
type badData struct{ error }

func (e badData) Unwrap() error { return e.error }

func causedByData(err error) bool {
	_, bad := errors.AsType[badData](err)
	return bad || refusesData(err)
}

// refusesData reports whether the database has refused some value. A trigger may
// do so with a state of its own, which is in none of PostgreSQL's classes.
func refusesData(err error) bool {
	state := sqldb.State(err)
	return sqldb.IsBadData(err) || state != "" && !postgresClass.MatchString(state)
}

var postgresClass = regexp.MustCompile(`^([023].|4[024]|5[3-8]|72|F0|HV|XX)`)

// isolate settles items in one round if it can, and otherwise in halves, so that
// a bad message leaves no partial effect and the others commit. It needs no
// savepoints, and so costs nothing while nothing fails.
func (c *Consumer) isolate(ctx context.Context, items []*item, committed func(*round)) error {
	for tries := 1; ; tries++ {
		r, err := c.settle(ctx, items)
		if err == nil {
			committed(r)
			return nil
		}
		bad := causedByData(err)
		again := errors.Is(err, errBlamed) || errors.Is(err, errRace) || sqldb.IsContention(err) || sqldb.IsStaleStatement(err)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, errFrozen):
			tries = 0
			retry.Sleep(ctx, 10*time.Millisecond)
		case (bad || again) && len(items) > 1:
			if err := c.isolate(ctx, items[:len(items)/2], committed); err != nil {
				return err
			}
			items, tries = items[len(items)/2:], 0
		case bad && items[0].failure == nil:
			items[0].failure = err
		case !again || tries > 3:
			return err
		}
	}
}
