package transport_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/transport"
)

type Deposited struct {
	Cents int64 `json:"cents"`
}

func (Deposited) EventType() string { return "account.deposited.v1" }

type Balance struct {
	Account string `db:"account" postrider:"stream"`
	Cents   int64  `db:"cents"`
}

// Two services with a database each, and a broker between them.
func Example() {
	server, err := testbroker.Start(testbroker.NATS)
	check(err)
	defer server.Close()
	url := server.URL() // such as nats://localhost:4222
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	bank, reports := open(dir, "bank.db"), open(dir, "reports.db")
	defer bank.Close()
	defer reports.Close()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	account := outbox.Stream{Type: "account", ID: "42"}
	tx, err := bank.DB().BeginTx(ctx, nil)
	check(err)
	version, err := bank.Append(ctx, tx, account, outbox.NewStream, Deposited{500}, Deposited{250})
	check(err)
	check(tx.Commit())

	// This is what "postrider relay --to URL --drain" does.
	sink, err := transport.OpenSink(url, nil)
	check(err)
	defer sink.Close()
	r, err := relay.New(bank, relay.Config{}, relay.Route{Name: "events", Sink: sink})
	check(err)
	check(r.Drain(ctx))

	balances, err := consumer.New(reports, consumer.Config{Name: "balances", Handlers: []consumer.Handler{
		consumer.StreamTable[Balance]("balances", "account").Project(func(row *Balance, _ outbox.Message, e Deposited) error {
			row.Cents += e.Cents
			return nil
		}),
	}})
	check(err)
	check(balances.Migrate(ctx))
	source, err := transport.OpenSource(url, "balances", []string{"account"}, nil)
	check(err)
	go func() { check(balances.Run(ctx, source)) }()

	check(balances.WaitFor(ctx, account, version))
	var cents int64
	check(reports.DB().QueryRowContext(ctx, `SELECT cents FROM balances`).Scan(&cents))
	fmt.Println(cents)
	// Output: 750
}

func open(dir, name string) *outbox.Store {
	store, err := connect.Open("sqlite:"+filepath.Join(dir, name), outbox.Config{})
	check(err)
	check(store.Migrate(context.Background()))
	return store
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
