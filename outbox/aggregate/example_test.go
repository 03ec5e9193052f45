package aggregate_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/aggregate"
	"github.com/postrider/postrider/outbox/connect"
)

type Account struct{ Balance int }

type Deposited struct {
	Amount int `json:"amount"`
}

func (Deposited) EventType() string { return "account.deposited.v1" }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	store, err := connect.Open("sqlite:"+filepath.Join(dir, "bank.db"), outbox.Config{})
	check(err)
	defer store.Close()
	check(store.Migrate(ctx))

	accounts, err := aggregate.New(store, aggregate.Config[Account]{
		StreamType: "account",
		Folds: []aggregate.Fold[Account]{
			aggregate.On(func(a *Account, e Deposited) { a.Balance += e.Amount }),
		},
	})
	check(err)
	_, err = accounts.Update(ctx, "acme", "42", func(root aggregate.Root[Account]) ([]outbox.Event, error) {
		if root.State.Balance > 1000 {
			return nil, errors.New("the account is full")
		}
		return []outbox.Event{Deposited{Amount: 30}, Deposited{Amount: 12}}, nil
	})
	check(err)

	root, err := accounts.Load(ctx, "acme", "42")
	check(err)
	fmt.Println(root.State.Balance, "at version", root.Version)
	// Output: 42 at version 2
}
