package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/tickets"
)

// faultTenant is not one of demoTenants, so that a later demo's check passes over it.
const faultTenant = "demo-faults"

// faults is three tickets, each of which meets a different failure at version 2.
// Later versions then wait behind it.
type faults struct {
	flaky, malformed, lost outbox.Stream
	hasFailed, wasLost     atomic.Bool
}

func (d *demo) plantFaults(ctx context.Context) (*faults, error) {
	var f faults
	for _, stream := range []*outbox.Stream{&f.flaky, &f.malformed, &f.lost} {
		state, err := d.open(ctx, faultTenant, time.Now)
		if *stream = state.Stream(); err != nil {
			return nil, err
		}
		if stream == &f.malformed {
			err = d.appendMalformed(ctx, state)
		} else {
			_, err = d.tickets.Update(ctx, faultTenant, state.ID, func(t *tickets.Ticket) error { return t.Assign("triage", time.Now()) })
		}
		if err == nil {
			_, err = d.traffic.run(ctx, state, "assign start resolve", time.Now)
		}
		if err != nil {
			return nil, err
		}
	}
	return &f, nil
}

// appendMalformed is a careless script that sends the assignee as a number.
func (d *demo) appendMalformed(ctx context.Context, ticket tickets.State) error {
	tx, err := d.ticketsStore.DB().BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	payload := fmt.Appendf(nil, `{"ticket_id":"%s","assignee":42,"at":%q}`, ticket.ID, ticket.UpdatedAt.Format(time.RFC3339))
	version, err := d.ticketsStore.Append(ctx, tx, ticket.Stream(), ticket.Version, outbox.Raw{Type: tickets.Assigned{}.EventType(), Payload: payload})
	if err != nil {
		return err
	}
	if _, err := tx.ExecContext(ctx, `UPDATE tickets SET version = $1 WHERE id = $2`, version, ticket.ID); err != nil {
		return err
	}
	return tx.Commit()
}

// handler gives up on the flaky ticket, but only the first time.
func (f *faults) handler() consumer.Handler {
	return consumer.HandleRaw(tickets.Assigned{}.EventType(), func(_ context.Context, _ *consumer.Tx, m outbox.Message) error {
		if m.Stream == f.flaky && !f.hasFailed.Swap(true) {
			return outbox.Permanent(errors.New(`the staff directory has no "triage" yet`))
		}
		return nil
	})
}

// route is a broker that loses one message, once.
func (f *faults) route(consumer outbox.Sink) relay.Route {
	lossy := func(ctx context.Context, batch []outbox.Message) []error {
		rest := slices.DeleteFunc(slices.Clone(batch), func(m outbox.Message) bool {
			return m.Stream == f.lost && m.Version == 2 && !f.wasLost.Swap(true)
		})
		if err := cmp.Or(consumer.Publish(ctx, rest)...); err != nil {
			return outbox.FailAll(len(batch), err)
		}
		return nil
	}
	return relay.Route{Name: faultTenant, Streams: outbox.Selection{Tenants: []string{faultTenant}}, Sink: outbox.SinkFunc(lossy)}
}

// stubbornArchive fails to repair the lost stream until an operator has acted on
// a gap. A sound one would close the gap before anyone saw it.
type stubbornArchive struct {
	outbox.Archive
	ops   *admin.Admin
	lost  outbox.Stream
	since time.Time
}

func (a *stubbornArchive) Fetch(ctx context.Context, spans []outbox.Span, each func([]outbox.Message) error) error {
	if slices.Contains(spans, outbox.Span{Stream: a.lost, From: 2, To: 2}) {
		actions, err := a.ops.Actions(ctx, 1000)
		if !slices.ContainsFunc(actions, func(act admin.Action) bool { return strings.Contains(act.Verb, "gap") && act.At.After(a.since) }) {
			return cmp.Or(err, errors.New("the archive timed out (planted by the demo)"))
		}
	}
	return a.Archive.Fetch(ctx, spans, each)
}
