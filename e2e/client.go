package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
)

var web = &http.Client{Timeout: time.Minute, Transport: &http.Transport{MaxIdleConnsPerHost: 16}}

// A Client is one tenant's user of the two HTTP APIs. It is safe for concurrent use.
type Client struct {
	// Tickets and Reporting are the services' addresses.
	Tickets, Reporting string
	Token              string
}

// A Ticket is the fields that both APIs return.
type Ticket struct {
	ID        string `json:"ticket_id"`
	Tenant    string `json:"tenant"`
	Subject   string `json:"subject"`
	Priority  string `json:"priority"`
	Status    string `json:"status"`
	Assignee  string `json:"assignee"`
	OpenedAt  string `json:"opened_at"`
	ClosedAt  string `json:"closed_at"`
	UpdatedAt string `json:"updated_at"`
	Version   int64  `json:"version"`
}

// StatusError is an answer other than success.
type StatusError struct {
	Status int
	Body   string
}

func (e *StatusError) Error() string { return fmt.Sprintf("HTTP %d: %s", e.Status, e.Body) }

// Call sends a request such as "GET /tickets" to the service that has the path.
func (c Client) Call(ctx context.Context, request string, body, answer any) error {
	method, path, _ := strings.Cut(request, " ")
	address := c.Tickets
	if strings.HasPrefix(path, "/reports") {
		address = c.Reporting
	}
	var encoded bytes.Buffer
	if body != nil {
		if err := json.NewEncoder(&encoded).Encode(body); err != nil {
			return err
		}
	}
	r, err := http.NewRequestWithContext(ctx, method, "http://"+address+path, &encoded)
	if err != nil {
		return err
	}
	r.Header.Set("Authorization", "Bearer "+c.Token)
	response, err := web.Do(r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if response.StatusCode >= 300 {
		return fmt.Errorf("%s: %w", request, &StatusError{response.StatusCode, string(text)})
	}
	if err != nil || answer == nil {
		return err
	}
	return json.Unmarshal(text, answer)
}

// Drive opens n tickets, and takes each a different way along a life that has
// every event in it.
func (c Client) Drive(ctx context.Context, n int) error {
	life := strings.Fields("assign start resolve close reopen start resolve close")
	for i := range n {
		var ticket Ticket
		opening := map[string]string{"requester": "requester-1", "subject": fmt.Sprint("Drucker № ", i, " <brennt>"), "priority": []string{"low", "urgent"}[i%2]}
		if err := c.Call(ctx, "POST /tickets", opening, &ticket); err != nil {
			return err
		}
		for _, command := range life[:len(life)-i%(len(life)+1)] {
			body := map[string]string{}
			if command == "assign" {
				body["assignee"] = fmt.Sprint("agent-", i%3)
			}
			if err := c.Call(ctx, "POST /tickets/"+ticket.ID+"/"+command, body, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

// List returns all of "/tickets" or "/reports/tickets", by id.
func (c Client) List(t testing.TB, path string) map[string]Ticket {
	t.Helper()
	all := map[string]Ticket{}
	for after := ""; ; {
		var page struct {
			Tickets []Ticket
			Next    string
		}
		require.NoError(t, c.Call(t.Context(), "GET "+path+"?after="+after, nil, &page))
		for _, ticket := range page.Tickets {
			all[ticket.ID] = ticket
		}
		if after = page.Next; after == "" {
			return all
		}
	}
}

// Check requires that the report comes to match the tickets service, and returns
// the number of tickets. No command may run meanwhile.
func (c Client) Check(t testing.TB) int {
	t.Helper()
	tickets := c.List(t, "/tickets")
	c.CheckReport(t, tickets)
	return len(tickets)
}

// CheckReport waits for each ticket's version, and then requires that the
// summaries and every total are exactly those of these tickets.
func (c Client) CheckReport(t testing.TB, tickets map[string]Ticket) {
	t.Helper()
	statuses, assignees, days := map[string]int{}, map[string]int{}, map[string]int{}
	for _, ticket := range tickets {
		request := fmt.Sprintf("GET /reports/tickets/%s?wait_for=%[1]s:%d", ticket.ID, ticket.Version)
		testdb.WaitFor(t, request, func() bool {
			err := c.Call(t.Context(), request, nil, nil)
			if refusal, ok := errors.AsType[*StatusError](err); ok && refusal.Status == http.StatusGatewayTimeout {
				return false
			}
			require.NoError(t, err)
			return true
		})
		statuses[ticket.Status]++
		assignees[ticket.Assignee]++
		if days["opened "+ticket.OpenedAt[:10]]++; ticket.ClosedAt != "" {
			days["closed "+ticket.ClosedAt[:10]]++
		}
	}
	require.Equal(t, tickets, c.List(t, "/reports/tickets"))

	for path, want := range map[string]map[string]int{"statuses": statuses, "assignees": assignees} {
		var got map[string]int
		require.NoError(t, c.Call(t.Context(), "GET /reports/"+path, nil, &got))
		require.Equal(t, want, got, path)
	}
	var totals []struct {
		Date           string
		Opened, Closed int
	}
	require.NoError(t, c.Call(t.Context(), "GET /reports/days", nil, &totals))
	got := map[string]int{}
	for _, day := range totals {
		got["opened "+day.Date], got["closed "+day.Date] = day.Opened, day.Closed
	}
	maps.DeleteFunc(got, func(_ string, n int) bool { return n == 0 })
	require.Equal(t, days, got)
}
