package tickets

import (
	"context"
	"database/sql"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

// Erase deletes a ticket's row and blanks its events, in one transaction. A
// tombstone tells consumers to drop what they have of it. It can be repeated.
func (r *Repository) Erase(ctx context.Context, tenant string, id ID) (archive.Erasure, error) {
	deleteRow := func(ctx context.Context, tx *sql.Tx, _ []outbox.Stream) error {
		_, err := tx.ExecContext(ctx, `DELETE FROM tickets WHERE tenant = $1 AND id = $2`, tenant, id)
		return err
	}
	return archive.EraseStreams(ctx, r.store, []outbox.Stream{State{Tenant: tenant, ID: id}.Stream()}, archive.EraseConfig{Also: deleteRow})
}
