package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/postrider/postrider/tickets"
)

var (
	demoTenants = []string{"demo-acme", "demo-globex", "demo-initech"}
	subjects    = []string{"The printer is on fire", "Cannot sign in", "An invoice is wrong", "The VPN drops every hour", "Export to CSV is slow"}
	priorities  = []tickets.Priority{tickets.Low, tickets.Normal, tickets.Normal, tickets.High, tickets.Urgent}
	lifecycles  = []string{
		"",
		"assign",
		"assign start assign",
		"assign start resolve",
		"assign start resolve close",
		"assign start resolve close",
		"assign start resolve close reopen",
		"assign start resolve reopen assign start resolve close",
		"assign start resolve close reopen start resolve close",
	}
)

// traffic runs real commands, each in a transaction of its own.
type traffic struct {
	tickets *tickets.Repository
	random  *rand.Rand
}

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

// lifecycle opens a ticket for some tenant and takes it through some history.
func (g traffic) lifecycle(ctx context.Context, clock func() time.Time) (tickets.State, error) {
	state, err := g.open(ctx, pick(g.random, demoTenants), clock)
	if err != nil {
		return state, err
	}
	return g.run(ctx, state, pick(g.random, lifecycles), clock)
}

func (g traffic) open(ctx context.Context, tenant string, clock func() time.Time) (tickets.State, error) {
	requester := fmt.Sprint("requester-", 1+g.random.IntN(50))
	ticket, err := tickets.Open(tenant, requester, pick(g.random, subjects), pick(g.random, priorities), clock())
	if err != nil {
		return tickets.State{}, err
	}
	err = g.tickets.Add(ctx, ticket)
	return ticket.State(), err
}

func (g traffic) run(ctx context.Context, state tickets.State, history string, clock func() time.Time) (_ tickets.State, err error) {
	commands := map[string]func(*tickets.Ticket, time.Time) error{
		"assign": func(t *tickets.Ticket, now time.Time) error {
			return t.Assign(fmt.Sprint("agent-", 1+g.random.IntN(4)), now)
		},
		"start":   (*tickets.Ticket).Start,
		"resolve": (*tickets.Ticket).Resolve,
		"close":   (*tickets.Ticket).Close,
		"reopen":  (*tickets.Ticket).Reopen,
	}
	for name := range strings.FieldsSeq(history) {
		state, err = g.tickets.Update(ctx, state.Tenant, state.ID, func(t *tickets.Ticket) error { return commands[name](t, clock()) })
		if err != nil {
			break
		}
	}
	return state, err
}

// pastClock starts in the last few days, and moves on by hours at each reading.
func (g traffic) pastClock() func() time.Time {
	now := time.Now().AddDate(0, 0, -2).Add(-time.Duration(g.random.Int64N(int64(72 * time.Hour))))
	return func() time.Time {
		now = now.Add(time.Duration(g.random.Int64N(int64(5 * time.Hour))))
		return now
	}
}
