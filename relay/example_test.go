package relay_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
)

func Example() {
	ctx := context.Background()
	store, closeStore := storeWithTickets(ctx)
	defer closeStore()

	printer := outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
		for _, m := range batch {
			fmt.Println(m.Topic, m.Stream, m.Version, m.Type)
		}
		return nil
	})
	r, err := relay.New(store, relay.Config{}, relay.Route{
		Name:    "acme",
		Sink:    printer,
		Streams: outbox.Selection{Tenants: []string{"acme"}},
		Topic:   func(m outbox.Message) string { return "helpdesk." + m.Topic },
	})
	if err != nil {
		log.Fatal(err)
	}
	// A service calls r.Run(ctx), which goes on until ctx ends.
	if err := r.Drain(ctx); err != nil {
		log.Fatal(err)
	}
	// Output:
	// helpdesk.ticket acme/ticket/1 1 ticket.opened.v1
	// helpdesk.ticket acme/ticket/1 2 ticket.closed.v1
}

// A sink reports on each message. One that it rejects is held with the rest of
// its stream, and the other streams go on.
func Example_rejectedMessage() {
	ctx := context.Background()
	store, closeStore := storeWithTickets(ctx)
	defer closeStore()

	sink := outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
		results := make([]error, len(batch))
		for i, m := range batch {
			if m.Stream.Tenant == "acme" {
				results[i] = outbox.Permanent(errors.New("the account is closed"))
				continue
			}
			fmt.Println(m.Stream, m.Version)
		}
		return results
	})
	r, err := relay.New(store, relay.Config{}, relay.Route{Name: "billing", Sink: sink})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(r.Drain(ctx))
	// Output:
	// globex/ticket/1 1
	// globex/ticket/1 2
	// route billing: some messages are held
}

// storeWithTickets returns a temporary store in which two tenants have each
// opened and closed a ticket.
func storeWithTickets(ctx context.Context) (store *outbox.Store, closeStore func()) {
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "relay-example")
	must(err)
	store, err = connect.Open("sqlite:"+filepath.Join(dir, "outbox.db"), outbox.Config{})
	must(err)
	must(store.Migrate(ctx))
	tx, err := store.DB().BeginTx(ctx, nil)
	must(err)
	for _, tenant := range []string{"acme", "globex"} {
		_, err = store.Append(ctx, tx, outbox.Stream{Tenant: tenant, Type: "ticket", ID: "1"}, outbox.NewStream,
			outbox.Raw{Type: "ticket.opened.v1", Payload: []byte(`{}`)}, outbox.Raw{Type: "ticket.closed.v1", Payload: []byte(`{}`)})
		must(err)
	}
	must(tx.Commit())
	return store, func() { must(errors.Join(store.Close(), os.RemoveAll(dir))) }
}
