package archive

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Usage is the room that a store takes, and how far retention can go.
type Usage struct {
	// Tables come largest first, each with its indexes. SQLite must read a whole
	// file to tell, so one over 32 MiB has the single entry "(file)".
	Tables []TableSize `json:"tables"`
	// PrunedTo is the highest position that has been deleted.
	PrunedTo int64 `json:"pruned_to"`
	// Limit is the highest position that may be deleted now.
	Limit int64 `json:"limit"`
	// HeldBackBy names the route that keeps Limit from the log's end, if one does.
	HeldBackBy string `json:"held_back_by,omitempty"`
}

// TableSize is a table's size on disk.
type TableSize struct {
	Name  string `json:"name"`
	Bytes int64  `json:"bytes"`
}

// Measure returns a store's usage, in a time that does not grow with the log.
func Measure(ctx context.Context, store *outbox.Store) (Usage, error) {
	var u Usage
	err := sqldb.Of(store).View(ctx, func(tx *sqldb.Tx) error {
		bar, err := readBarrier(tx)
		if err != nil {
			return err
		}
		if u.Limit = bar.position; bar.behind {
			u.HeldBackBy = bar.route
		}
		var fileBytes int64
		if err := tx.Row(`SELECT position, `+tx.Pick("0", "(SELECT page_count * page_size FROM pragma_page_count, pragma_page_size)")+`
			FROM postrider.pruned`).Scan(&u.PrunedTo, &fileBytes); err != nil {
			return err
		}
		if fileBytes > 32<<20 {
			u.Tables = []TableSize{{"(file)", fileBytes}}
			return nil
		}
		return tx.Query(func(rows *sql.Rows) error {
			var table TableSize
			err := rows.Scan(&table.Name, &table.Bytes)
			u.Tables = append(u.Tables, table)
			return err
		}, tx.Pick(`SELECT c.relname, coalesce(pg_total_relation_size(c.oid), 0) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
				WHERE n.nspname = '{schema}' AND c.relkind = 'r'`,
			`SELECT substr(m.tbl_name, length('{schema}') + 2), sum(d.pgsize) FROM sqlite_master m JOIN dbstat('main', 1) d USING (name)
				WHERE m.tbl_name GLOB '{schema}_*' GROUP BY 1`)+` ORDER BY 2 DESC, 1`)
	})
	if err != nil {
		return Usage{}, fmt.Errorf("archive: measure: %w", err)
	}
	return u, nil
}
