package consumer

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"github.com/postrider/postrider/internal/held"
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
	if err == nil && c.effects && slices.ContainsFunc(items, isErased) {
		return held.AwaitErasedClaims(ctx, c.db, c.owner)
	}
	return err
}

// settleAll is settle for any number of items, which it deals out to workers and rounds.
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
		var lanes []string
		lanes, err = c.settle(ctx, items[:size])
		woken = append(woken, lanes...)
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

// inVersionOrder sorts each stream's items among the places that they came in.
func inVersionOrder(items []*item) []*item {
	places := make(map[string][]int, len(items))
	for i, it := range items {
		places[it.laneKey] = append(places[it.laneKey], i)
	}
	ordered := slices.Clone(items)
	for _, arrived := range places {
		if len(arrived) > 1 {
			byVersion := slices.Clone(arrived)
			slices.SortStableFunc(byVersion, func(a, b int) int { return cmp.Compare(items[a].Version, items[b].Version) })
			for n, place := range arrived {
				ordered[place] = items[byVersion[n]]
			}
		}
	}
	return ordered
}
