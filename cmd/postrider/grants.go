package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
)

func grantsCommand(a *app) *cobra.Command {
	var user string
	var names []string
	for _, role := range admin.Roles() {
		names = append(names, string(role))
	}
	cmd := &cobra.Command{
		Use:   "grants [" + strings.Join(names, "|") + "]...",
		Short: "Print the least PostgreSQL privileges that each role needs",
		Long: `Print the least PostgreSQL privileges that each role needs. It does not connect.

Create the users yourself. Apply the migrator's SQL, migrate as that user, and then apply the rest.`,
		Example: `  postrider grants relay --user relay_service | psql app
  postrider grants appender consumer --user billing | psql app`,
		ValidArgs: names,
		RunE: func(cmd *cobra.Command, roles []string) error {
			if len(roles) == 0 && user != "" {
				return cli.Usagef("name the roles to give to %s", user)
			} else if len(roles) == 0 {
				roles = names
			}
			var scripts []string
			for _, role := range roles {
				script, err := admin.Grants(a.db.Schema, admin.Role(role), cmp.Or(user, "postrider_"+role))
				if err != nil {
					return withExitStatus(err)
				}
				scripts = append(scripts, "-- "+role+"\n"+script)
			}
			_, err := fmt.Fprint(cmd.OutOrStdout(), strings.Join(scripts, "\n"))
			return err
		},
	}
	cmd.Flags().StringVar(&user, "user", "", "the PostgreSQL `user` to grant to (default: postrider_ROLE)")
	return cmd
}
