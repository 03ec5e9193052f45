package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
)

type Deposited struct {
	Cents int64 `json:"cents"`
}

func (Deposited) EventType() string { return "account.deposited.v1" }

type Balance struct {
	Account string `db:"account" postrider:"stream"`
	Cents   int64  `db:"cents"`
}

// A first projection, fed straight from the outbox.
func Example() {
	ctx, store, done := exampleStore()
	defer done()

	balances := consumer.StreamTable[Balance]("balances", "account")
	c, err := consumer.New(store, consumer.Config{
		Name: "balances",
		Handlers: []consumer.Handler{
			balances.Project(func(row *Balance, _ outbox.Message, e Deposited) error {
				row.Cents += e.Cents
				return nil
			}),
			consumer.Ignore("account.renamed.v1"),
		},
		Archive: store,
	})
	must(err)
	must(c.Migrate(ctx))
	go func() { must(c.Run(ctx, relay.Source(store, relay.Config{}, relay.Route{Name: "balances"}))) }()

	account := outbox.Stream{Type: "account", ID: "42"}
	tx, err := store.DB().BeginTx(ctx, nil)
	must(err)
	version, err := store.Append(ctx, tx, account, outbox.NewStream, Deposited{500}, Deposited{250})
	must(err)
	must(tx.Commit())

	must(c.WaitFor(ctx, account, version))
	var cents int64
	must(store.DB().QueryRowContext(ctx, `SELECT cents FROM balances WHERE account = '42'`).Scan(&cents))
	fmt.Println(cents)
	// Output: 750
}

func ExampleTable_ProjectShared() {
	ctx, store, done := exampleStore()
	defer done()

	type Day struct {
		Date  string `db:"date" postrider:"key"`
		Cents int64  `db:"cents"`
	}
	handler := consumer.SharedTable[Day]("daily_deposits").ProjectShared(
		func(m outbox.Message, _ Deposited) Day { return Day{Date: m.OccurredAt.Format("2006-01-02")} },
		func(row *Day, _ outbox.Message, e Deposited) error {
			row.Cents += e.Cents
			return nil
		})

	c, err := consumer.New(store, consumer.Config{Name: "days", Handlers: []consumer.Handler{handler}})
	must(err)
	must(c.Migrate(ctx))
	must(errors.Join(c.Publish(ctx, []outbox.Message{deposit("42", 1), deposit("43", 1), deposit("42", 1)})...))
	var cents int64
	must(store.DB().QueryRowContext(ctx, `SELECT cents FROM daily_deposits`).Scan(&cents))
	fmt.Println(cents, "with", c.Stats().Duplicates, "duplicate")
	// Output: 200 with 1 duplicate
}

func ExampleHandle() {
	ctx, store, done := exampleStore()
	defer done()

	handler := consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e Deposited) error {
		if e.Cents <= 0 {
			return outbox.Permanent(errors.New("a deposit must be positive"))
		}
		_, err := tx.ExecContext(ctx, `INSERT INTO ledger VALUES ($1, $2)`, m.Stream.ID, e.Cents)
		return err
	})

	_, err := store.DB().ExecContext(ctx, `CREATE TABLE ledger (account text, cents bigint)`)
	must(err)
	c, err := consumer.New(store, consumer.Config{Name: "ledger", Handlers: []consumer.Handler{handler}})
	must(err)
	must(errors.Join(c.Publish(ctx, []outbox.Message{deposit("42", 1), deposit("42", 3)})...))
	fmt.Println(c.Stats().Applied, "applied,", c.Stats().Held, "held for version 2")
	// Output: 1 applied, 1 held for version 2
}

func ExampleEffect() {
	ctx, store, done := exampleStore()
	defer done()
	sendReceipt := func(_ context.Context, _, account string, cents int64) error {
		_, err := fmt.Println("account", account, "received", cents)
		return err
	}

	c, err := consumer.New(store, consumer.Config{
		Name:  "receipts",
		Start: consumer.FromBeginning(),
		Handlers: []consumer.Handler{
			consumer.Effect(func(ctx context.Context, key string, m outbox.Message, e Deposited) error {
				return sendReceipt(ctx, key, m.Stream.ID, e.Cents)
			}),
		},
	})

	must(err)
	must(errors.Join(c.Publish(ctx, []outbox.Message{deposit("42", 1), deposit("42", 1)})...))
	must(c.Drain(ctx))
	// Output: account 42 received 100
}

func deposit(account string, version int64) outbox.Message {
	return outbox.Message{ID: fmt.Sprint(account, "-", version), Stream: outbox.Stream{Type: "account", ID: account}, Version: version,
		Type: Deposited{}.EventType(), Payload: []byte(`{"cents": 100}`)}
}

func exampleStore() (_ context.Context, _ *outbox.Store, done func()) {
	slog.SetLogLoggerLevel(slog.LevelError)
	dir, err := os.MkdirTemp("", "example")
	must(err)
	store, err := connect.Open("sqlite:"+filepath.Join(dir, "example.db"), outbox.Config{})
	must(err)
	ctx, cancel := context.WithCancel(context.Background())
	must(store.Migrate(ctx))
	return ctx, store, func() {
		cancel()
		_ = errors.Join(store.Close(), os.RemoveAll(dir))
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
