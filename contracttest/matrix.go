package contracttest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

// SeedVariable replaces the seed of every [Matrix] when it is set.
const SeedVariable = "POSTRIDER_CONTRACT_SEED"

// A Matrix delivers messages in every way that a broker may, each time into a
// new database, and wants the rows that one clean delivery gives. It compares
// every table that is not Postrider's own, and the events that handlers append.
type Matrix struct {
	// NewConsumer builds the consumer on a store, and creates any tables that its
	// Migrate does not. It is called many times, and may be twice for one store.
	NewConsumer func(ctx context.Context, store *outbox.Store) (*consumer.Consumer, error)
	// Seed decides the shuffles. The default is 1, so that a test does not flake.
	Seed uint64
	// Shuffles is the number of random orders, 4 by default.
	Shuffles int
	// Ignore lists what may differ, as "table" or "table.column": a serial id, say.
	Ignore []string
	// PostgresURL is as for [NewStoreOn].
	PostgresURL string
}

// Run fails the test at the first delivery that ends in other rows, or that
// leaves a message held. The messages must have each stream from its start.
func (m Matrix) Run(t *testing.T, messages []outbox.Message) {
	t.Helper()
	if err := m.Check(t, messages); err != nil {
		t.Errorf("contracttest: %v", err)
	}
}

// Check is Run, but returns the failure. It needs t for a fake clock.
func (m Matrix) Check(t *testing.T, messages []outbox.Message) (err error) {
	m.Seed, m.Shuffles = cmp.Or(m.Seed, 1), cmp.Or(m.Shuffles, 4)
	if text := os.Getenv(SeedVariable); text != "" {
		if m.Seed, err = strconv.ParseUint(text, 10, 64); err != nil {
			return fmt.Errorf("%s: %w", SeedVariable, err)
		}
	}
	switch {
	case m.NewConsumer == nil:
		return errors.New("Matrix.NewConsumer is nil")
	case m.Shuffles < 0:
		return errors.New("Matrix.Shuffles is negative")
	case len(messages) == 0:
		return errors.New("the matrix has no messages to deliver")
	}
	want, err := m.outcome(t, clean, messages)
	if err != nil {
		return fmt.Errorf("one clean delivery fails: %w", err)
	}
	for _, s := range scenarios(messages, rand.New(rand.NewPCG(m.Seed, 0)), m.Shuffles) {
		if fault := m.compare(t, s, s.order, want); fault != nil {
			return m.explain(t, s, messages, want, fault)
		}
	}
	return nil
}

// explain tells a handler that is random from one that minds the scenario, and
// finds a short order that shows the fault.
func (m Matrix) explain(t *testing.T, s scenario, messages []outbox.Message, want state, fault error) error {
	const repeats = 10
	for range repeats {
		if again := m.compare(t, clean, messages, want); again != nil {
			s, fault = clean, again
			s.order, s.fault = messages, "two clean deliveries at the same instant differ: a handler is not deterministic"
			break
		}
	}
	order := shrink(s.order, func(order []outbox.Message) bool {
		// The same messages, once each and in the log's order.
		ordered := slices.DeleteFunc(slices.Clone(messages), func(m outbox.Message) bool { return !slices.ContainsFunc(order, sameAs(m)) })
		want, err := m.outcome(t, clean, ordered)
		if err != nil {
			return false
		}
		err = m.compare(t, s, order, want)
		fault = cmp.Or(err, fault)
		return err != nil
	})
	labels := make([]string, len(order))
	for i, message := range order {
		labels[i] = label(message)
	}
	return fmt.Errorf("%s\nseed %d (%s); the shortest order found that shows it:%s\n%w", s.fault, m.Seed, SeedVariable, bullets(labels), fault)
}

func (m Matrix) compare(t *testing.T, s scenario, order []outbox.Message, want state) error {
	got, err := m.outcome(t, s, order)
	if err != nil {
		return err
	}
	return want.diff(got)
}

// outcome plays a scenario in a new database.
func (m Matrix) outcome(t *testing.T, s scenario, order []outbox.Message) (_ state, err error) {
	store, remove, err := createStore(t.Context(), m.PostgresURL)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, remove()) }()
	play := func(t *testing.T) {
		d := &delivery{ctx: t.Context(), matrix: m, store: store}
		if d.consumer, err = d.newConsumer(); err == nil {
			if err = s.deliver(d, order); err == nil {
				err = d.consumer.Drain(d.ctx)
			}
		}
	}
	if s.now.IsZero() {
		play(t)
	} else if err = openConnections(t.Context(), store, 2); err == nil {
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Until(s.now))
			play(t)
		})
	}
	if err != nil {
		return nil, err
	}
	return readState(t.Context(), store, m.Ignore)
}

// openConnections fills the pool while the clock is real. A certificate would
// not be valid by the fake one.
func openConnections(ctx context.Context, store *outbox.Store, n int) error {
	for range n {
		conn, err := store.DB().Conn(ctx)
		if err != nil {
			return err
		}
		defer conn.Close()
	}
	return nil
}

func sameAs(m outbox.Message) func(outbox.Message) bool {
	return func(other outbox.Message) bool { return other.ID == m.ID }
}

// shrink removes what it can from an order while it still fails. A stream loses
// only its last versions, since a missing version would be a fault of its own.
func shrink(order []outbox.Message, fails func([]outbox.Message) bool) []outbox.Message {
	budget := 150 // each try costs two databases
	try := func(shorter []outbox.Message) {
		if len(shorter) > 0 && len(shorter) < len(order) && budget > 0 {
			if budget--; fails(shorter) {
				order = shorter
			}
		}
	}
	for before := 0; len(order) != before; {
		before = len(order)
		// Lower versions first: they take the most with them.
		for _, m := range slices.SortedStableFunc(slices.Values(order), func(a, b outbox.Message) int { return cmp.Compare(a.Version, b.Version) }) {
			try(slices.DeleteFunc(slices.Clone(order), func(other outbox.Message) bool {
				return other.ID == m.ID || m.HasStream() && other.Stream == m.Stream && other.Version > m.Version
			}))
		}
		for i := len(order) - 1; i >= 0; i-- {
			if rest := slices.Delete(slices.Clone(order), i, i+1); slices.ContainsFunc(rest, sameAs(order[i])) {
				try(rest)
			}
		}
	}
	return order
}
