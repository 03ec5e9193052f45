package reporting

import (
	"context"
	"database/sql"
	"slices"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

// Handlers returns the projections of both tables.
func Handlers() []consumer.Handler { return slices.Concat(summaryHandlers, dayHandlers) }

// Config returns the consumer's configuration. Add an Archive to have gaps repaired.
func Config() consumer.Config {
	return consumer.Config{Name: "reporting", Handlers: Handlers(), Streams: outbox.Selection{StreamTypes: []string{StreamType}}}
}

// Reports is the two tables: the consumer that writes them, and their queries.
// Call the consumer's Migrate, and then its Run with a source of ticket events.
type Reports struct {
	*consumer.Consumer
	db *sql.DB
}

// New returns the reports in a store's database, given [Config] or a variation of it.
func New(store *outbox.Store, config consumer.Config) (*Reports, error) {
	c, err := consumer.New(store, config)
	if err != nil {
		return nil, err
	}
	return &Reports{Consumer: c, db: store.DB()}, nil
}

// WaitForTicket returns once every query includes a version of a ticket.
func (r *Reports) WaitForTicket(ctx context.Context, tenant, id string, version int64) error {
	return r.WaitFor(ctx, outbox.Stream{Tenant: tenant, Type: StreamType, ID: id}, version)
}
