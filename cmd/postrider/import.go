package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

func init() { commands = append(commands, importCommand) }

func importCommand(a *app) *cobra.Command {
	var config archive.ImportConfig
	var limits outbox.Config
	cmd := &cobra.Command{
		Use:   "import FILE",
		Short: "Add exported history, all of it or none",
		Long: `Add the history in a file that export wrote; "-" is standard input.

Each event must be its stream's next version, or identical to one that is there
already, so importing twice adds nothing. After a bad line, nothing is imported.`,
		Example: `  postrider import history.jsonl
  gunzip < acme.jsonl.gz | postrider import --relay -`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			store, err := a.db.OpenWith(limits)
			if err != nil {
				return err
			}
			defer store.Close()
			if err := requireMigrated(cmd.Context(), a.db, store); err != nil {
				return err
			}
			source := cmd.InOrStdin()
			if args[0] != "-" {
				file, err := os.Open(args[0])
				if err != nil {
					return cli.WithStatus(cli.ExitUsage, err)
				}
				defer file.Close()
				source = file
			}
			done, err := archive.Import(cmd.Context(), store, source, config)
			if err == nil && done.Events+done.Snapshots > 0 {
				err = a.recordHistory(cmd, store, admin.Action{Verb: "import", Target: filepath.Base(args[0]), Count: done.Events})
			}
			if err != nil {
				return err
			}
			return a.report(cmd, done, "Imported %s and %s. Already present: %d. Left out as erased: %d.",
				count(done.Events, "event"), count(done.Snapshots, "snapshot"), done.Present, done.Erased)
		},
	}
	cmd.Flags().BoolVar(&config.Relay, "relay", false, "let routes send the imported events")
	cmd.Flags().IntVar(&limits.MaxPayloadBytes, "max-payload-bytes", outbox.DefaultMaxPayloadBytes, "largest payload to take")
	return cmd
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
