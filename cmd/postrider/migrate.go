package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/internal/cli"
)

func migrateCommand(a *app) *cobra.Command {
	var printOnly bool
	var from uint16
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Create or upgrade the tables",
		Long:  "Create or upgrade the tables. It is safe to run from many processes at once, beside live writers.",
		Example: `  postrider migrate --db sqlite:outbox.db
  postrider migrate --print > 001_postrider.sql`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("from") && !printOnly {
				return cli.Usagef("--from needs --print")
			}
			if printOnly && a.db.URL == "" {
				a.db.URL = "postgres://" // only the dialect matters
			}
			store, err := a.db.Open()
			if err != nil {
				return err
			}
			defer store.Close()
			if printOnly {
				_, err := fmt.Fprint(cmd.OutOrStdout(), store.MigrationSQL(int(from)))
				return err
			}
			if err := store.Migrate(cmd.Context()); err != nil {
				return err
			}
			version, err := schemaVersion(cmd.Context(), store)
			if err != nil {
				return err
			}
			return a.report(cmd, map[string]any{"schema": store.Schema(), "version": version},
				"Schema %s is at version %d.", store.Schema(), version)
		},
	}
	cmd.Flags().BoolVar(&printOnly, "print", false, "print the SQL, to run in one transaction, and do not connect; for PostgreSQL unless --db is SQLite")
	cmd.Flags().Uint16Var(&from, "from", 0, "with --print, the schema `version` to start from")
	return cmd
}
