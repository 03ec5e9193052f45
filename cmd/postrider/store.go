package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/migrate"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// openExisting does not connect. It refuses a mistyped SQLite path, at which the
// first statement would leave an empty database.
func openExisting(db cli.Database, config outbox.Config) (*outbox.Store, error) {
	store, err := db.OpenWith(config)
	if err != nil || store.Dialect() != outbox.SQLite {
		return store, err
	}
	_, path, _ := strings.Cut(strings.TrimSpace(db.URL), ":")
	if _, err := os.Stat(strings.TrimPrefix(path, "//")); errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Join(fmt.Errorf("there is no database at %s; 'postrider migrate' creates one", path), store.Close())
	}
	return store, nil
}

// withStore makes a RunE that works on the store, which must be migrated.
func (a *app) withStore(run func(cmd *cobra.Command, args []string, store *outbox.Store) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		store, err := openExisting(a.db, a.store)
		if err != nil {
			return err
		}
		defer store.Close()
		if err := requireMigrated(cmd.Context(), store); err != nil {
			return err
		}
		return run(cmd, args, store)
	}
}

func requireMigrated(ctx context.Context, store *outbox.Store) error {
	version, err := schemaVersion(ctx, store)
	if latest := migrate.Latest(sqldb.Of(store)); err == nil && version < latest {
		return fmt.Errorf("schema %q is at version %d, and this build needs %d: run 'postrider migrate'", store.Schema(), version, latest)
	}
	return err
}

func schemaVersion(ctx context.Context, store *outbox.Store) (version int, err error) {
	err = sqldb.Of(store).View(ctx, func(tx *sqldb.Tx) (err error) {
		version, err = migrate.Version(tx)
		return err
	})
	if err != nil {
		return 0, fmt.Errorf("the database: %w", err)
	}
	return version, nil
}

// recordHistory notes a change that has been committed, even after an interrupt.
func (a *app) recordHistory(cmd *cobra.Command, store *outbox.Store, action admin.Action) error {
	action.Target, action.Reason = held.Text(action.Target), held.Text(action.Reason)
	ops, err := admin.New(admin.Database{Name: databaseName(a.db), Store: store})
	if err == nil {
		err = ops.As(a.actor()).Record(context.WithoutCancel(cmd.Context()), action)
	}
	if err != nil {
		return fmt.Errorf("the %s took effect, but could not be recorded: %w", action.Verb, err)
	}
	return nil
}
