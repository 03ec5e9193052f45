package main

import (
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

func importCommand(a *app) *cobra.Command {
	var config archive.ImportConfig
	cmd := &cobra.Command{
		Use:   "import FILE",
		Short: "Add exported history, all of it or none",
		Long: `Add the history in a file that export wrote; "-" is standard input.

Each event must be its stream's next version, or identical to one that is there
already, so importing twice adds nothing. After a bad line, nothing is imported.`,
		Example: `  postrider import history.jsonl
  gunzip < acme.jsonl.gz | postrider import --relay -`,
		Args: cobra.ExactArgs(1),
		RunE: a.withStore(func(cmd *cobra.Command, args []string, store *outbox.Store) error {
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
		}),
	}
	cmd.Flags().BoolVar(&config.Relay, "relay", false, "let routes send the imported events")
	cmd.Flags().IntVar(&a.store.MaxPayloadBytes, "max-payload-bytes", outbox.DefaultMaxPayloadBytes, "largest payload to take")
	return cmd
}
