package reporting_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"sync"
	"time"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/tickets"
)

// Both services in one process and one database, with no broker.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "reporting")
	check(err)
	defer os.RemoveAll(dir)
	store, err := connect.Open("sqlite:"+dir+"/helpdesk.db", outbox.Config{})
	check(err)
	defer store.Close()
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	reports, err := reporting.New(store, reporting.Config())
	check(err)
	check(reports.Migrate(ctx))
	running.Go(func() { check(reports.Run(ctx, relay.Source(store, relay.Config{}, relay.Route{Name: "reporting"}))) })

	repository := tickets.NewRepository(store)
	check(repository.Migrate(ctx))
	ticket, err := tickets.Open("acme", "requester-1", "The printer is on fire", tickets.Urgent, time.Now())
	check(err)
	check(repository.Add(ctx, ticket))

	id, version := ticket.State().ID.String(), ticket.State().Version
	check(reports.WaitForTicket(ctx, "acme", id, version))
	summary, err := reports.Ticket(ctx, "acme", id)
	check(err)
	fmt.Println(summary.TicketID, summary.Status, summary.Subject)
	// Output: 1 open The printer is on fire
}
