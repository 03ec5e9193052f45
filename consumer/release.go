package consumer

import (
	"context"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// workOffHeld sends the held messages that are due through the gate again.
func (c *Consumer) workOffHeld(ctx context.Context) error {
	if c.effects {
		return c.runEffects(ctx)
	}
	for {
		items, err := c.loadDue(ctx, maxRound, maxRound)
		if err != nil || len(items) == 0 {
			return err
		}
		if _, err := c.settleAll(ctx, items); err != nil {
			return err
		}
	}
}

// loadDue reads the fronts of the lanes that are due: maxRows in all, or one of each.
func (c *Consumer) loadDue(ctx context.Context, maxLanes, maxRows int) (items []*item, err error) {
	err = c.db.Update(ctx, func(tx *sqldb.Tx) error {
		lanes, err := c.owner.Due(tx, c.known, maxLanes)
		if err == nil {
			items, err = c.loadHeld(tx, lanes, maxRows)
		}
		return err
	})
	return items, err
}

// release settles the fronts of lanes, and returns the lanes that have more to give.
func (c *Consumer) release(ctx context.Context, lanes []string) ([]string, error) {
	var items []*item
	err := c.db.View(ctx, func(tx *sqldb.Tx) (err error) {
		items, err = c.loadHeld(tx, lanes, maxRound)
		return err
	})
	if err != nil || len(items) == 0 {
		return nil, err
	}
	return c.settleAll(ctx, items)
}

func (c *Consumer) loadHeld(tx *sqldb.Tx, lanes []string, maxRows int) ([]*item, error) {
	entries, err := c.owner.Load(tx, lanes, maxRows, outbox.DefaultBatchBytes)
	items := make([]*item, len(entries))
	for i := range entries {
		items[i] = &item{Message: &entries[i].Message, laneKey: entries[i].Lane, stored: true, seq: entries[i].Seq}
	}
	return items, err
}
