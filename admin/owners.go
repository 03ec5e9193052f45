package admin

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// An Owner is a route or a consumer, written "route:NAME" or "consumer:NAME".
type Owner string

// RouteOwner returns the owner for a route's name.
func RouteOwner(name string) Owner { return Owner(held.Route(name)) }

// ConsumerOwner returns the owner for a consumer's name.
func ConsumerOwner(name string) Owner { return Owner(held.Consumer(name)) }

// Name returns the route's or consumer's own name.
func (o Owner) Name() string {
	_, name, _ := strings.Cut(string(o), ":")
	return name
}

// IsRoute reports whether the owner is a route.
func (o Owner) IsRoute() bool { return o == RouteOwner(o.Name()) }

// Owners lists the routes and consumers of all the databases.
func (a *Admin) Owners(ctx context.Context) (owners []Owner, err error) {
	err = a.viewEach(ctx, func(_ Database, tx *sqldb.Tx) error {
		found, err := listOwners(tx)
		owners = append(owners, found...)
		return err
	})
	return owners, err
}

func listOwners(tx *sqldb.Tx) ([]Owner, error) {
	return tx.Column[Owner](`SELECT 'route:' || name FROM postrider.routes UNION ALL SELECT 'consumer:' || name FROM postrider.consumers ORDER BY 1`)
}

// locate returns the one database that has an owner, and an Admin for it alone.
func (a *Admin) locate(ctx context.Context, owner Owner) (in *Admin, store *outbox.Store, err error) {
	for _, d := range a.databases {
		one, _ := a.In(d.Name)
		switch err := one.requireOwner(ctx, owner); {
		case errors.Is(err, ErrNotFound):
		case err != nil:
			return nil, nil, err
		case in != nil:
			return nil, nil, invalid("both %s and %s have %s; choose one database", in.databases[0].Name, d.Name, owner)
		default:
			in, store = one, d.Store
		}
	}
	if in == nil {
		return nil, nil, a.requireOwner(ctx, owner)
	}
	return in, store, nil
}

// requireOwner keeps a mistyped name from passing for one with nothing wrong.
func (a *Admin) requireOwner(ctx context.Context, owner Owner) error {
	owners, err := a.Owners(ctx)
	if err == nil && !slices.Contains(owners, owner) {
		return notFound("there is no %q among %v", owner, owners)
	}
	return err
}
