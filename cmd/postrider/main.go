// Command postrider is the relay process and the operator's tool. It works on
// any service's outbox and consumers, through their tables alone.
package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/redis/go-redis/v9/logging"
	"github.com/spf13/cobra"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/migrate"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

func main() {
	logging.Disable() // the Redis client would repeat our logs in a format of its own
	cli.Main(newRoot())
}

// app holds the settings that every command shares.
type app struct {
	db             cli.Database
	also           []string
	only, operator string
	json           bool
	// relay is here because the doctor reads it too.
	relay relaySettings
}

// commands builds the subcommands. Each file adds its own in an init function.
var commands []func(*app) *cobra.Command

func newRoot() *cobra.Command {
	a := &app{}
	root := &cobra.Command{
		Use:   "postrider",
		Short: "Relay a transactional outbox, and operate its routes and consumers",
		Long: `Relay a transactional outbox, and operate its routes and consumers.

Every flag is also a variable and a key of the --config file:
--db is POSTRIDER_DB and db, and relay's --to is POSTRIDER_RELAY_TO and relay.to.

Exit status: 0 done, 1 failed, 2 bad usage or setting, 3 a check found a problem, 4 not found.`,
	}
	a.db.AddFlags(root.PersistentFlags())
	root.PersistentFlags().StringArrayVar(&a.also, "also-db", nil, "a further database to look in, such as a consumer's, as `URL[#SCHEMA]`; may be repeated")
	root.PersistentFlags().StringVar(&a.only, "only-db", "", "work on just one of the databases, by its `name` in status")
	root.PersistentFlags().StringVar(&a.operator, "operator", "", "`name` under which actions are recorded (default: user@host)")
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print JSON for scripts instead of tables")
	for _, command := range commands {
		root.AddCommand(command(a))
	}
	return root
}

// withStore makes a RunE that works on the store, which must be migrated.
func (a *app) withStore(run func(cmd *cobra.Command, args []string, store *outbox.Store) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		store, err := a.db.Open()
		if err != nil {
			return err
		}
		defer store.Close()
		if err := requireMigrated(cmd.Context(), a.db, store); err != nil {
			return err
		}
		return run(cmd, args, store)
	}
}

// requireFile keeps a mistyped SQLite path from leaving an empty database behind.
func requireFile(db cli.Database) error {
	if path, ok := strings.CutPrefix(db.URL, "sqlite:"); ok {
		if _, err := os.Stat(strings.TrimPrefix(path, "//")); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("there is no database at %s; 'postrider migrate' creates one", path)
		}
	}
	return nil
}

func requireMigrated(ctx context.Context, db cli.Database, store *outbox.Store) error {
	if err := requireFile(db); err != nil {
		return err
	}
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

// report prints what a command did: value with --json, and a sentence without.
func (a *app) report(cmd *cobra.Command, value any, format string, args ...any) error {
	if a.json {
		return cli.PrintJSON(cmd.OutOrStdout(), value)
	}
	_, err := fmt.Fprintln(cmd.OutOrStdout(), cli.Text(fmt.Sprintf(format, args...)))
	return err
}
