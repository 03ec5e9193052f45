// Command helpdesk runs the example help desk: its two services, and a demo of
// the whole path from a command to a report.
package main

import (
	"github.com/spf13/cobra"

	"github.com/postrider/postrider/internal/cli"
)

func main() { cli.Main(newRoot()) }

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "helpdesk",
		Short: "An example help desk built on Postrider",
		Long: `An example help desk built on Postrider.

Every flag is also a variable and a key of the --config file:
--db is POSTRIDER_DB and db, and --tokens is POSTRIDER_TOKENS and tokens.`,
	}
	db := &cli.Database{}
	db.AddFlags(root.PersistentFlags())
	root.AddCommand(demoCommand(db), ticketsCommand(db), reportingCommand(db), backfillCommand(db))
	return root
}
