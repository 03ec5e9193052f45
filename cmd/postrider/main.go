// Command postrider is the relay process and the operator's tool. It works on
// any service's outbox and consumers, through their tables alone.
package main

import (
	"github.com/redis/go-redis/v9/logging"
	"github.com/spf13/cobra"

	"github.com/postrider/postrider/internal/cli"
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
	// store holds the flags of a command that configure the store of --db.
	store outbox.Config
	// relay is here because the doctor reads it too.
	relay relaySettings
}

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
	root.AddCommand(
		migrateCommand(a), relayCommand(a), grantsCommand(a), doctorCommand(a), probeCommand(),
		statusCommand(a), traceCommand(a), tailCommand(a), actionsCommand(a), consoleCommand(a),
		heldCommand(a), gapsCommand(a), routeCommand(a), consumerCommand(a), rebuildCommand(a), reconcileCommand(a),
		exportCommand(a), importCommand(a), pruneCommand(a), eraseCommand(a))
	return root
}
