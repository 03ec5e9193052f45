package archive

import (
	"context"
	"fmt"

	"github.com/postrider/postrider/internal/sqldb"
)

// unreachableCopies clears SQLite's free space, and lists what an erasure leaves.
func unreachableCopies(ctx context.Context, db sqldb.DB, config EraseConfig) ([]string, error) {
	var copies []string
	err := db.View(ctx, func(tx *sqldb.Tx) (err error) {
		copies, err = tx.Column[string](`
			SELECT 'route ' || name || ': what it has sent, in a broker or sink outside this database, and in consumers until they get the tombstone' FROM postrider.routes
			UNION ALL SELECT 'consumer ' || name || ': its rows until it applies the tombstone, and whatever its handlers wrote or sent' FROM postrider.consumers
			UNION ALL SELECT owner || ' holds ' || count(*) || ' messages whose envelope is unreadable and names nothing that is erased'
				FROM postrider.held WHERE ` + isUnreadable + ` GROUP BY owner ORDER BY 1`)
		if err != nil {
			return err
		}
		tables, err := topicTables(tx)
		for _, table := range tables {
			if !table.mayBlank {
				copies = append(copies, "the SQL topic in table "+table.name+", which is not in Watermill's format, or on which this user lacks SELECT and UPDATE")
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	copies = append(copies, "your own tables", "exported files, backups and logs", "the reasons and filters that operators typed, in the records of actions and discards",
		"the envelopes, which stay: tenant, stream id, event id, type, topic, key and time")
	if db.IsPostgres() {
		return append(copies, "PostgreSQL's write-ahead log, and old row versions until vacuum reuses their space"), nil
	}
	busy := true
	if !config.SkipVacuum {
		if _, err = db.Pool.ExecContext(ctx, `VACUUM`); err == nil {
			err = db.Pool.QueryRowContext(ctx, `PRAGMA wal_checkpoint(TRUNCATE)`).Scan(&busy, new(int), new(int))
		}
		if err != nil {
			return nil, fmt.Errorf("the rows are erased, but the file's free space could not be cleared: %w", err)
		}
	}
	if busy {
		copies = append(copies, "the SQLite file's free space and write-ahead log, until an erasure can vacuum them with no reader in the way")
	}
	return copies, nil
}
