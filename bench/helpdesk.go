package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/tickets"
)

// benchHelpdesk opens tickets over HTTP, and waits for each one's row in another database.
func benchHelpdesk(l *lab) {
	for _, dialect := range dialects {
		store := l.newStore(dialect)
		repository := tickets.NewRepository(store)
		must(repository.Migrate(l.ctx))
		reports := get(reporting.New(l.newStore(dialect), reporting.Config()))
		must(reports.Migrate(l.ctx))
		stop := l.background(func(ctx context.Context) error {
			return reports.Run(ctx, relay.Source(store, relay.Config{}, relay.Route{Name: "reporting"}))
		})
		api := httptest.NewServer(tickets.NewHandler(repository, "acme", slog.Default()))
		l.cleanup(api.Close)
		api.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = 64

		const steadyRate = 200
		// The first second opens the connections and starts the route, and is left out.
		warmUp := min(l.size(5*steadyRate), steadyRate)
		delays := make([]float64, warmUp+l.size(10*steadyRate))
		var steady errgroup.Group
		for n, began := 0, time.Now(); n < len(delays); n++ {
			due := began.Add(time.Duration(n) * time.Second / steadyRate)
			time.Sleep(time.Until(due))
			steady.Go(func() error {
				return catch(func() {
					must(reports.WaitForTicket(l.ctx, "acme", openTicket(api), 1))
					delays[n] = milliseconds(time.Since(due))
				})
			})
		}
		must(steady.Wait())
		l.report(on(dialect, "Command to report row at 200/s, p50"), " ms", target{}, quantile(delays[warmUp:], 0.5))
		l.report(on(dialect, "Command to report row at 200/s, p99"), " ms", target{}, quantile(delays[warmUp:], 0.99))

		l.report(on(dialect, "Commands to report rows, 16 clients"), "/s", target{}, rate(func() int {
			var clients errgroup.Group
			clients.SetLimit(16)
			for range l.size(10_000) {
				clients.Go(func() error { return catch(func() { openTicket(api) }) })
			}
			must(clients.Wait())
			return l.await(applied(reports.Consumer), len(delays)+l.size(10_000), 0) - len(delays)
		}))
		stop()
	}
}

func openTicket(api *httptest.Server) string {
	response, err := api.Client().Post(api.URL+"/tickets", "application/json",
		strings.NewReader(`{"requester": "customer", "subject": "The printer is offline", "priority": "low"}`))
	must(err)
	defer response.Body.Close()
	var ticket struct {
		ID string `json:"ticket_id"`
	}
	if err := json.NewDecoder(response.Body).Decode(&ticket); err != nil || response.StatusCode != http.StatusCreated {
		must(fmt.Errorf("open a ticket: %s", response.Status))
	}
	return ticket.ID
}
