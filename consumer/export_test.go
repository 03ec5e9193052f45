package consumer

import "context"

// ReadDue reads the held messages that are due, and leaves their round for later.
func (c *Consumer) ReadDue(ctx context.Context) (settle func() error, err error) {
	items, err := c.loadDue(ctx, maxRound, maxRound)
	return func() error {
		_, err := c.settleAll(ctx, items)
		return err
	}, err
}
