package admin

import (
	"context"
	"fmt"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

// change makes a change that has a transaction of its own, and then records it.
func (a *Admin) change(ctx context.Context, owner Owner, action Action, do func(context.Context, *outbox.Store, string) error) error {
	if err := checkText(a.actor); err != nil {
		return err
	}
	in, store, err := a.locate(ctx, owner)
	if err != nil {
		return err
	}
	if err := do(ctx, store, owner.Name()); err != nil {
		return err
	}
	action.Target = string(owner) + action.Target
	if err := in.Record(context.WithoutCancel(ctx), action); err != nil {
		return fmt.Errorf("done, but not recorded: %w", err)
	}
	return nil
}

// Pause stops a route or a consumer in all its processes, after the batch in hand.
func (a *Admin) Pause(ctx context.Context, owner Owner) error {
	pause := consumer.Pause
	if owner.IsRoute() {
		pause = relay.Pause
	}
	return a.change(ctx, owner, Action{Verb: "pause"}, pause)
}

// Resume undoes [Admin.Pause].
func (a *Admin) Resume(ctx context.Context, owner Owner) error {
	resume := consumer.Resume
	if owner.IsRoute() {
		resume = relay.Resume
	}
	return a.change(ctx, owner, Action{Verb: "resume"}, resume)
}

// Rewind makes a route send again everything after a position; 0 is the
// beginning. It refuses to move a route forwards, which is [Admin.SkipTo].
func (a *Admin) Rewind(ctx context.Context, route string, position int64) error {
	return a.move(ctx, route, position, Action{Verb: "rewind"}, func(current int64) error {
		if position > current {
			return invalid("route %s is at %d, so moving it to %d would pass over messages", route, current, position)
		}
		return nil
	})
}

// SkipTo makes a route pass over, for good, every committed message up to a position.
func (a *Admin) SkipTo(ctx context.Context, route string, position int64, reason string) error {
	if err := checkReason(reason); err != nil {
		return err
	}
	return a.move(ctx, route, position, Action{Verb: "skip", Reason: reason}, func(current int64) error {
		if position < current {
			return invalid("route %s is already at %d, past %d", route, current, position)
		}
		return nil
	})
}

func (a *Admin) move(ctx context.Context, route string, position int64, action Action, allow func(current int64) error) error {
	if position < 0 {
		return invalid("the position %d is negative", position)
	}
	action.Target = fmt.Sprintf(" to %d", position)
	return a.change(ctx, RouteOwner(route), action, func(ctx context.Context, store *outbox.Store, name string) error {
		err := sqldb.Of(store).View(ctx, func(tx *sqldb.Tx) error {
			var current int64
			if err := tx.Row(`SELECT position FROM postrider.routes WHERE name = $1`, name).Scan(&current); err != nil {
				return err
			}
			return allow(current)
		})
		if err != nil {
			return err
		}
		return relay.Rewind(ctx, store, name, position)
	})
}

// RemoveRoute forgets a route's cursor and what it holds. It refuses while a
// process leads the route.
func (a *Admin) RemoveRoute(ctx context.Context, route, reason string) error {
	if err := checkReason(reason); err != nil {
		return err
	}
	return a.change(ctx, RouteOwner(route), Action{Verb: "remove", Reason: reason}, relay.Remove)
}
