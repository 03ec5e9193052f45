// Package migrate holds the numbered migrations of each dialect, and applies them.
package migrate

import (
	"context"
	"embed"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

// A migration is the folder DIALECT/NNN. Its files run in the order of their names.
//
//go:embed postgres sqlite
var files embed.FS

// Latest is the version that this build's migrations lead to.
func Latest(db sqldb.DB) int {
	folders, _ := files.ReadDir(string(db.Dialect))
	return len(folders)
}

// Script returns the SQL that leads from a version to the latest.
func Script(db sqldb.DB, from int) string {
	var script strings.Builder
	for version := from + 1; version <= Latest(db); version++ {
		names, _ := fs.Glob(files, path.Join(string(db.Dialect), fmt.Sprintf("%03d", version), "*.sql"))
		for _, name := range names {
			text, _ := files.ReadFile(name)
			script.Write(text)
			script.WriteByte('\n')
		}
		fmt.Fprintf(&script, "INSERT INTO postrider.migrations (version) VALUES (%d);\n", version)
	}
	return db.Rewrite(script.String())
}

// Version returns the installed version, which is 0 before the first migration.
func Version(tx *sqldb.Tx) (version int, err error) {
	var installed bool
	err = tx.Row(tx.Pick(
		// Unlike to_regclass, this sees a table created while we waited for the lock.
		`SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'migrations')`,
		`SELECT EXISTS (SELECT 1 FROM sqlite_master WHERE name = 'postrider.migrations')`)).Scan(&installed)
	if err == nil && installed {
		err = tx.Row(`SELECT coalesce(max(version), 0) FROM postrider.migrations`).Scan(&version)
	}
	return version, err
}

// Up applies the missing migrations in one transaction. It leaves a schema from
// a newer build alone, so that old processes can start during a rolling deploy.
func Up(ctx context.Context, db sqldb.DB) error {
	// SQLite does not wait where two processes both switch a new file to WAL.
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		if err := up(ctx, db.WithTimeout(0)); !sqldb.IsContention(err) || time.Now().After(deadline) {
			return err
		}
	}
}

func up(ctx context.Context, db sqldb.DB) error {
	// With nothing to do, a starting process need not wait for SQLite's write lock.
	var installed int
	if err := db.View(ctx, func(tx *sqldb.Tx) (err error) {
		installed, err = Version(tx)
		return err
	}); err != nil || installed >= Latest(db) {
		return err
	}
	return db.Update(ctx, func(tx *sqldb.Tx) error {
		if err := tx.Lock("migrate"); err != nil {
			return err
		}
		version, err := Version(tx)
		if err != nil || version >= Latest(db) {
			return err
		}
		_, err = tx.SQL.ExecContext(ctx, Script(db, version))
		return err
	})
}
