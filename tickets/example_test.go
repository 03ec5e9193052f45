package tickets_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/tickets"
)

func Example() {
	ctx := context.Background()
	dir, _ := os.MkdirTemp("", "tickets")
	defer os.RemoveAll(dir)
	store, err := connect.Open("sqlite:"+dir+"/tickets.db", outbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	repository := tickets.NewRepository(store)
	if err := repository.Migrate(ctx); err != nil {
		log.Fatal(err)
	}

	ticket, err := tickets.Open("acme", "requester-1", "The printer is on fire", tickets.Urgent, time.Now())
	if err != nil {
		log.Fatal(err)
	}
	if err := repository.Add(ctx, ticket); err != nil {
		log.Fatal(err)
	}
	id := ticket.State().ID

	state, err := repository.Update(ctx, "acme", id, func(t *tickets.Ticket) error { return t.Assign("agent-1", time.Now()) })
	fmt.Println(state.Stream(), state.Version, err)

	_, err = repository.Update(ctx, "acme", id, func(t *tickets.Ticket) error { return t.Close(time.Now()) })
	fmt.Println(err)
	// Output:
	// acme/ticket/1 2 <nil>
	// illegal transition: cannot close a ticket that is open
}
