package contracttest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A scenario is one row of the matrix.
type scenario struct {
	// fault is what it means if the scenario ends in other rows.
	fault string
	order []outbox.Message
	// deliver must work on any part of the order too.
	deliver func(d *delivery, order []outbox.Message) error
	// now, if set, is the time at which a fake clock stands.
	now time.Time
}

// These differ in every unit, weekday included. One is before any event and one
// long after, which catches a handler that only asks whether something is overdue.
var (
	pastNow   = time.Date(2000, time.February, 2, 3, 4, 5, 6007008, time.UTC)
	futureNow = time.Date(2151, time.September, 19, 16, 37, 48, 859960971, time.UTC)
)

// clean is the delivery with which all others are compared.
var clean = scenario{deliver: inBatches(math.MaxInt), now: pastNow}

func scenarios(messages []outbox.Message, random *rand.Rand, shuffles int) []scenario {
	var twice, aba, early, late []outbox.Message
	for i, m := range messages {
		twice = append(twice, m, m)
		aba = append(append(aba, m), messages[max(i-1, 0):i]...)
		if m.Version == 2 || !m.HasStream() && i%2 == 0 {
			late = append(late, m)
		} else {
			early = append(early, m)
		}
	}
	reversed := slices.Clone(messages)
	slices.Reverse(reversed)
	differs := func(how string) string { return "the rows differ from those of one clean delivery " + how }
	const readsClock = "the rows depend on the time of delivery: a handler reads the clock"
	all := []scenario{
		{fault: readsClock, order: messages, deliver: clean.deliver, now: futureNow},
		{fault: readsClock, order: messages, deliver: clean.deliver},
		{fault: differs("in batches of 1"), order: messages, deliver: inBatches(1)},
		{fault: differs("in batches of 3"), order: messages, deliver: inBatches(3)},
		{fault: differs("when each message comes twice"), order: twice, deliver: inBatches(3)},
		{fault: differs("when a message comes again after the next (A, B, A)"), order: aba, deliver: inBatches(2)},
		{fault: differs("when the order is reversed"), order: reversed, deliver: inBatches(1)},
		{fault: differs("when a gap is filled late"), order: append(early, late...), deliver: inBatches(max(len(early), 1))},
		{fault: differs("after a rebuild"), order: messages, deliver: (*delivery).thenRebuild},
		{fault: differs("after a failure before commit"), order: messages, deliver: (*delivery).failThenSucceed},
	}
	for i := range shuffles {
		order := append(slices.Clone(messages), messages[random.IntN(len(messages))])
		random.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
		size := 1 + random.IntN(len(order))
		all = append(all, scenario{fault: differs(fmt.Sprintf("in shuffle %d, in batches of %d", i+1, size)), order: order, deliver: inBatches(size)})
	}
	// This comes last because it alone may not fail the same way twice.
	return append(all, scenario{fault: differs("with two consumers at once"), order: messages, deliver: (*delivery).concurrently})
}

// A delivery is one scenario under way.
type delivery struct {
	ctx      context.Context
	matrix   Matrix
	store    *outbox.Store
	consumer *consumer.Consumer
}

func (d *delivery) newConsumer() (*consumer.Consumer, error) {
	c, err := d.matrix.NewConsumer(d.ctx, d.store)
	if err == nil && c == nil {
		err = errors.New("it returned no consumer")
	}
	if err != nil {
		return nil, fmt.Errorf("Matrix.NewConsumer: %w", err)
	}
	return c, c.Migrate(d.ctx)
}

func inBatches(size int) func(*delivery, []outbox.Message) error {
	return func(d *delivery, order []outbox.Message) error {
		for batch := range slices.Chunk(order, size) {
			if err := publish(d.ctx, d.consumer, batch); err != nil {
				return err
			}
		}
		return nil
	}
}

// concurrently gives every message to each of two instances, as in a rebalance.
func (d *delivery) concurrently(order []outbox.Message) (err error) {
	second := *d
	if second.consumer, err = d.newConsumer(); err != nil {
		return err
	}
	var group errgroup.Group
	group.Go(func() error { return inBatches(2)(d, order) })
	group.Go(func() error { return inBatches(3)(&second, order) })
	return errors.Join(group.Wait(), second.consumer.Drain(d.ctx))
}

// failThenSucceed makes the database refuse the consumer's write to its inbox,
// which follows the handlers' work, and then delivers again. A constraint
// would not do, since the consumer would blame the message.
func (d *delivery) failThenSucceed(order []outbox.Message) error {
	db := sqldb.Of(d.store)
	_, err := db.Exec(d.ctx, db.Pick(`
		CREATE FUNCTION postrider.refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE io_error USING MESSAGE = ''this failure is simulated by contracttest''; END';
		CREATE TRIGGER refuse AFTER INSERT ON postrider.inbox FOR EACH ROW EXECUTE FUNCTION postrider.refuse()`,
		`CREATE TRIGGER postrider.refuse AFTER INSERT ON postrider.inbox BEGIN SELECT "this failure is simulated by contracttest"(); END`))
	if err != nil {
		return err
	}
	_ = publish(d.ctx, d.consumer, order) // meant to fail
	if _, err := db.Exec(d.ctx, db.Pick(`DROP FUNCTION postrider.refuse CASCADE`, `DROP TRIGGER postrider.refuse`)); err != nil {
		return err
	}
	// The consumer may have held messages for a retry, whose backoff is not waited out.
	if _, err := db.Exec(d.ctx, `UPDATE postrider.held SET next_try = 0 WHERE next_try IS NOT NULL`); err != nil {
		return err
	}
	return publish(d.ctx, d.consumer, order)
}
