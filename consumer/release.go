package consumer

import (
	"context"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// workOffHeld sends the held messages that are due through the gate again.
func (c *Consumer) workOffHeld(ctx context.Context) error {
	if c.effects {
		return c.runEffects(ctx)
	}
	for {
		lanes, err := c.dueLanes(ctx, maxRound)
		if err != nil || len(lanes) == 0 {
			return err
		}
		if _, err := c.release(ctx, lanes); err != nil {
			return err
		}
	}
}

func (c *Consumer) dueLanes(ctx context.Context, limit int) (lanes []string, err error) {
	err = c.db.Update(ctx, func(tx *sqldb.Tx) error {
		lanes, err = c.owner.Due(tx, c.known, limit)
		return err
	})
	return lanes, err
}

// release settles the fronts of lanes, and returns the lanes that have more to give.
func (c *Consumer) release(ctx context.Context, lanes []string) ([]string, error) {
	items, err := c.loadHeld(ctx, lanes, maxRound)
	if err != nil || len(items) == 0 {
		return nil, err
	}
	return c.settleAll(ctx, items)
}

func (c *Consumer) loadHeld(ctx context.Context, lanes []string, maxRows int) ([]*item, error) {
	var entries []held.Entry
	err := c.db.View(ctx, func(tx *sqldb.Tx) (err error) {
		entries, err = c.owner.Load(tx, lanes, maxRows, outbox.DefaultBatchBytes)
		return err
	})
	items := make([]*item, len(entries))
	for i := range entries {
		items[i] = &item{Message: &entries[i].Message, laneKey: entries[i].Lane, stored: true}
	}
	return items, err
}
