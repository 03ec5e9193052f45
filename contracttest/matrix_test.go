package contracttest_test

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

type orderRow struct {
	Tenant string `db:"tenant" postrider:"tenant"`
	ID     string `db:"id" postrider:"stream"`
	Value  int64  `db:"value"`
}

type totalRow struct {
	Tenant string `db:"tenant" postrider:"key"`
	Value  string `db:"value"`
}

// history is three orders, each placed and then paid twice.
func history(t *testing.T) []outbox.Message {
	store := contracttest.NewStore(t)
	return contracttest.Capture(t, store, func() error {
		for _, id := range []string{"1", "2", "3"} {
			testdb.Append(t, store, order(id), placed{id, 250, time.Now()}, paid{"card"}, paid{"cash"})
		}
		return nil
	})
}

// matrixOf has a table "notes" besides those of the handlers.
func matrixOf(handlers func(*outbox.Store) []consumer.Handler) contracttest.Matrix {
	return contracttest.Matrix{NewConsumer: func(ctx context.Context, store *outbox.Store) (*consumer.Consumer, error) {
		if _, err := store.DB().ExecContext(ctx, `CREATE TABLE IF NOT EXISTS notes (note text, noise bigint)`); err != nil {
			return nil, err
		}
		return consumer.New(store, consumer.Config{Name: "billing", Handlers: handlers(store), Logger: slog.New(slog.DiscardHandler)})
	}}
}

// onPlaced is a matrix for one handler of placed.
func onPlaced(handler consumer.Handler) contracttest.Matrix {
	return matrixOf(func(*outbox.Store) []consumer.Handler {
		return []consumer.Handler{handler, consumer.Ignore("order.paid")}
	})
}

func projecting(value func(placed) int64) contracttest.Matrix {
	return onPlaced(consumer.StreamTable[orderRow]("orders", "order").Project(func(row *orderRow, _ outbox.Message, e placed) error {
		row.Value = value(e)
		return nil
	}))
}

func TestContractMatrixPassesSoundHandlers(t *testing.T) {
	messages, orders := history(t), consumer.StreamTable[orderRow]("orders", "order")
	eachServer(t, func(t *testing.T, postgresURL string) {
		var rolledBack atomic.Bool
		matrix := matrixOf(func(store *outbox.Store) []consumer.Handler {
			var calls atomic.Int64
			return []consumer.Handler{
				orders.Project(func(row *orderRow, m outbox.Message, _ paid) error {
					row.Value = row.Value*10 + m.Version
					return nil
				}),
				consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e placed) error {
					if calls.Add(1) > 3 {
						rolledBack.Store(true)
					}
					_, err := tx.ExecContext(ctx, `INSERT INTO notes VALUES ($1, $2)`, e.OrderID, rand.Int64())
					return errors.Join(err, store.AppendUnordered(ctx, tx, "acme", raw("invoice.due", e.OrderID)))
				}),
			}
		})
		matrix.PostgresURL, matrix.Ignore, matrix.Shuffles = postgresURL, []string{"notes.noise"}, 1
		matrix.Run(t, messages)
		require.True(t, rolledBack.Load(), "the failure before commit must come after the handlers")
	})
}

// No handler can see a repeat or a gap, since the gate comes first. The consumers' counts do.
func TestContractMatrixReallyRepeatsReordersAndRaces(t *testing.T) {
	messages, sound := history(t)[:3], projecting(func(placed) int64 { return 1 })
	consumers := map[*outbox.Store][]*consumer.Consumer{}
	contracttest.Matrix{Shuffles: 1, NewConsumer: func(ctx context.Context, store *outbox.Store) (*consumer.Consumer, error) {
		c, err := sound.NewConsumer(ctx, store)
		consumers[store] = append(consumers[store], c)
		return c, err
	}}.Run(t, messages)

	type counts struct{ consumers, duplicates, held int64 }
	var deliveries []counts
	for _, group := range consumers {
		sum := counts{consumers: int64(len(group))}
		for _, c := range group {
			sum.duplicates += c.Stats().Duplicates
			sum.held += c.Stats().Held
		}
		deliveries = append(deliveries, sum)
	}
	require.Contains(t, deliveries, counts{1, 3, 0}, "each twice")
	require.Contains(t, deliveries, counts{1, 2, 0}, "A, B, A")
	require.Contains(t, deliveries, counts{1, 0, 2}, "reversed")
	require.Contains(t, deliveries, counts{1, 0, 1}, "a gap filled late")
	require.Contains(t, deliveries, counts{2, 3, 0}, "two consumers")
}

func TestContractMatrixCatchesStateThatNoColumnKeeps(t *testing.T) {
	type forgetful struct {
		Tenant string `db:"tenant" postrider:"tenant"`
		ID     string `db:"id" postrider:"stream"`
		Value  int64  `db:"value"`
		Seen   int64  `db:"-"`
	}
	matrix := matrixOf(func(*outbox.Store) []consumer.Handler {
		return []consumer.Handler{consumer.Ignore("order.placed"),
			consumer.StreamTable[forgetful]("orders", "order").Project(func(row *forgetful, _ outbox.Message, _ paid) error {
				row.Seen++
				row.Value = row.Seen
				return nil
			})}
	})
	require.ErrorContains(t, matrix.Check(t, history(t)[:3]), "in batches of 1")
}

func TestContractMatrixCatchesTheClock(t *testing.T) {
	messages := history(t)[:4]
	flag := func(set bool) int64 { return map[bool]int64{true: 1}[set] }
	for name, value := range map[string]func(placed) int64{
		"nanosecond": func(placed) int64 { return time.Now().UnixNano() },
		"second":     func(placed) int64 { return int64(time.Now().Second()) },
		"day":        func(placed) int64 { return time.Now().Unix() / 86400 },
		"weekday":    func(placed) int64 { return int64(time.Now().Weekday()) },
		"overdue":    func(e placed) int64 { return flag(time.Since(e.At) > 72*time.Hour) },
		"recent":     func(e placed) int64 { return flag(time.Since(e.At).Abs() < time.Hour) },
	} {
		t.Run(name, func(t *testing.T) {
			err := projecting(value).Check(t, messages)
			require.ErrorContains(t, err, "a handler reads the clock")
			require.Equal(t, 1, strings.Count(err.Error(), "(version "))
		})
	}
}

func TestContractMatrixCatchesChance(t *testing.T) {
	err := projecting(func(placed) int64 { return rand.Int64() }).Check(t, history(t))
	require.ErrorContains(t, err, "a handler is not deterministic")
}

func TestContractMatrixShrinksAnOrderThatMatters(t *testing.T) {
	lastWins := onPlaced(consumer.SharedTable[totalRow]("latest").ProjectShared(
		func(m outbox.Message, _ placed) totalRow { return totalRow{Tenant: m.Stream.Tenant} },
		func(row *totalRow, _ outbox.Message, e placed) error {
			row.Value = e.OrderID
			return nil
		}))
	t.Setenv(contracttest.SeedVariable, "42")
	require.EqualError(t, lastWins.Check(t, history(t)), `the rows differ from those of one clean delivery when the order is reversed
seed 42 (POSTRIDER_CONTRACT_SEED); the shortest order found that shows it:
  - event "order.placed" (version 1 of "acme/order/2")
  - event "order.placed" (version 1 of "acme/order/1")
a clean delivery has:
  - latest: tenant="acme" value="2"
this one has:
  - latest: tenant="acme" value="1"`)
}

func TestContractMatrixCatchesStateOutsideTheTransaction(t *testing.T) {
	matrix := matrixOf(func(*outbox.Store) []consumer.Handler {
		seen := map[string]bool{}
		return []consumer.Handler{consumer.Handle(func(ctx context.Context, tx *consumer.Tx, _ outbox.Message, e placed) (err error) {
			if !seen[e.OrderID] {
				_, err = tx.ExecContext(ctx, `INSERT INTO notes (note) VALUES ($1)`, e.OrderID)
			}
			seen[e.OrderID] = true
			return err
		})}
	})
	require.ErrorContains(t, matrix.Check(t, history(t)[:1]), "after a failure before commit")
}

func TestContractMatrixCatchesAProjectionThatARebuildWouldChange(t *testing.T) {
	matrix := matrixOf(func(*outbox.Store) []consumer.Handler {
		folds := map[string]int64{}
		return []consumer.Handler{consumer.StreamTable[orderRow]("orders", "order").Project(func(row *orderRow, m outbox.Message, _ placed) error {
			folds[m.ID]++
			row.Value = folds[m.ID]
			return nil
		})}
	})
	require.ErrorContains(t, matrix.Check(t, history(t)[:1]), "after a rebuild")
}

func TestContractMatrixRefusesToCompareNothing(t *testing.T) {
	messages, sound := history(t), projecting(func(placed) int64 { return 1 })
	require.ErrorContains(t, sound.Check(t, nil), "no messages")
	require.ErrorContains(t, sound.Check(t, messages[1:]), "gap")
	require.ErrorContains(t, contracttest.Matrix{}.Check(t, messages), "NewConsumer is nil")
	failing := onPlaced(consumer.Handle(func(context.Context, *consumer.Tx, outbox.Message, placed) error { return errors.New("out of stock") }))
	require.ErrorContains(t, failing.Check(t, messages), "out of stock")
}
