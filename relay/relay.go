package relay

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/outbox"
)

// ErrHeld reports that Drain forwarded what it could, and that some messages are held.
var ErrHeld = errors.New("some messages are held")

// A Relay runs routes. Call Run or Drain on it, one at a time.
type Relay struct {
	runners []*runner
	busy    sync.Mutex
}

// New checks the settings and routes. It does not touch the database.
func New(store *outbox.Store, config Config, routes ...Route) (*Relay, error) {
	if err := config.applyDefaults(); err != nil {
		return nil, fmt.Errorf("relay: %w", err)
	}
	if store == nil {
		return nil, errors.New("relay: the store is nil")
	}
	if len(routes) == 0 {
		return nil, errors.New("relay: there are no routes")
	}
	r := &Relay{}
	for i, route := range routes {
		switch err := held.CheckName(route.Name); {
		case err != nil:
			return nil, fmt.Errorf("relay: route %d: %w", i+1, err)
		case route.Sink == nil:
			return nil, fmt.Errorf("relay: route %s has no Sink", route.Name)
		case slices.ContainsFunc(routes[:i], func(other Route) bool { return other.Name == route.Name }):
			return nil, fmt.Errorf("relay: two routes are named %s", route.Name)
		}
		r.runners = append(r.runners, newRunner(store, config, route))
	}
	return r, nil
}

// Run forwards messages until ctx ends, and then returns nil. It outlasts any
// outage. A route stops only for what needs an operator, such as
// [outbox.ErrLogRewound] or [outbox.ErrPruned]. Ready says so at once, and Run
// returns those errors once no route is left running.
func (r *Relay) Run(ctx context.Context) error { return r.run(ctx, false) }

// Drain forwards what is committed now, and returns. Where another process
// leads a route, it waits for that one to do so. It retries an outage until ctx
// ends, and returns [ErrHeld] if any message is left held.
func (r *Relay) Drain(ctx context.Context) error { return r.run(ctx, true) }

func (r *Relay) run(ctx context.Context, drain bool) error {
	if !r.busy.TryLock() {
		return errors.New("relay: it is already running or draining")
	}
	defer r.busy.Unlock()
	return r.each(func(route *runner) error { return route.run(ctx, drain) })
}

// Ready returns nil if every route can reach the database and, where it leads,
// its sink. Otherwise it says what is wrong.
func (r *Relay) Ready() error {
	return r.each(func(route *runner) error { return route.health.problem() })
}

func (r *Relay) each(do func(*runner) error) error {
	errs := make([]error, len(r.runners))
	var routes sync.WaitGroup
	for i, route := range r.runners {
		routes.Go(func() {
			if err := do(route); err != nil {
				errs[i] = fmt.Errorf("route %s: %w", route.Name, err)
			}
		})
	}
	routes.Wait()
	return errors.Join(errs...)
}

// Source returns a route as the source of a consumer, which then needs no
// broker. The route's Sink is left out: Deliver supplies it.
func Source(store *outbox.Store, config Config, route Route) outbox.Source {
	return source{store, config, route}
}

type source struct {
	store  *outbox.Store
	config Config
	route  Route
}

func (s source) Deliver(ctx context.Context, sink outbox.Sink) error {
	s.route.Sink = sink
	relay, err := New(s.store, s.config, s.route)
	if err != nil {
		return err
	}
	return relay.Run(ctx)
}
