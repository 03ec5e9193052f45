package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

func eraseCommand(a *app) *cobra.Command {
	var tenant, reason string
	var config archive.EraseConfig
	cmd := &cobra.Command{
		Use:   "erase (TENANT/TYPE/ID... | --tenant NAME) --reason TEXT",
		Short: "Remove the content of streams or of a tenant, for good",
		Long: `Remove payloads and headers from the log and from held messages, and delete
snapshots. Ids and versions stay. Consumers get a tombstone through their routes,
and projections drop their rows. It cannot be undone, and is safe to repeat.

Run it on the database that has the log. It lists the copies that it cannot reach.`,
		Example: `  postrider erase acme/ticket/42 --reason "request 1187"
  postrider erase --tenant acme --reason "contract ended"`,
		RunE: a.withStore(func(cmd *cobra.Command, args []string, store *outbox.Store) error {
			streams, err := parseStreams(args)
			switch {
			case err != nil:
				return err
			case (tenant == "") == (len(streams) == 0):
				return cli.Usagef("name either streams or a --tenant")
			case strings.TrimSpace(reason) == "":
				return cli.Usagef("give a --reason, for the record")
			}
			var done archive.Erasure
			target := strings.Join(args, " ")
			if tenant != "" {
				target = "tenant " + tenant
				done, err = archive.EraseTenant(cmd.Context(), store, tenant, config)
			} else {
				done, err = archive.EraseStreams(cmd.Context(), store, streams, config)
			}
			found := done.Streams+done.Messages > 0
			if found || tenant != "" && err == nil {
				err = errors.Join(err, a.recordHistory(cmd, store, admin.Action{Verb: "erase", Target: target, Reason: reason, Count: done.Messages}))
			}
			if err == nil && found {
				err = printErasure(a, cmd, done)
			}
			switch {
			case err != nil:
				return err
			case len(done.Unknown) > 0:
				return cli.WithStatus(cli.ExitNotFound, fmt.Errorf("the log has no stream %q", done.Unknown))
			case !found:
				return cli.WithStatus(cli.ExitNotFound, fmt.Errorf("the log has nothing to erase of tenant %q", tenant))
			}
			return nil
		}),
	}
	cmd.Flags().StringVar(&tenant, "tenant", "", "erase all of this tenant's messages; stop its writers first")
	cmd.Flags().StringVar(&reason, "reason", "", "why, for the record; it is kept, so leave personal data out")
	cmd.Flags().BoolVar(&config.SkipVacuum, "skip-vacuum", false, "do not rewrite a SQLite file, whose free space may then keep erased bytes")
	return cmd
}

func printErasure(a *app, cmd *cobra.Command, done archive.Erasure) error {
	err := a.report(cmd, done, "Erased %s in %s. Copies may remain in:", count(done.Messages, "message"), count(done.Streams, "stream"))
	for _, place := range done.Unreachable {
		if err == nil && !a.json {
			err = a.report(cmd, nil, "  - %s", place)
		}
	}
	return err
}
