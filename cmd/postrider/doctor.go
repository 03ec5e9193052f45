package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/relay"
)

func doctorCommand(a *app) *cobra.Command {
	var roles []string
	var to string
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the schema, permissions, durability, cursors and brokers",
		Long: `Check the schema, permissions, durability, cursors and brokers, and name each remedy.

It tries the destinations in the relay's settings, and exits with status 3 if any check fails.`,
		Args: cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			routes, err := routesToCheck(a, cmd, to)
			if err != nil {
				return cli.WithStatus(cli.ExitUsage, err)
			}
			defer closeSinks(routes)
			var required []admin.Role
			for _, role := range roles {
				required = append(required, admin.Role(role))
			}
			findings, err := ops.Doctor(cmd.Context(), required...)
			if err != nil {
				return err
			}
			for _, route := range routes {
				findings = append(findings, checkDestination(cmd.Context(), route))
			}
			return printFindings(a, cmd, findings)
		}),
	}
	cmd.Flags().StringSliceVar(&roles, "role", nil, fmt.Sprint("require that the user has these of the roles ", admin.Roles()))
	cmd.Flags().StringVar(&to, "to", "", "try this destination `URL` instead of the relay's")
	return cmd
}

func routesToCheck(a *app, cmd *cobra.Command, to string) ([]relay.Route, error) {
	settings := &routeSettings{one: routeSpec{To: to}}
	if to == "" {
		relayCmd, _, _ := cmd.Root().Find([]string{"relay"})
		if _, err := cli.LoadSettings(relayCmd); err != nil {
			return nil, err
		}
		settings = &a.relay.routeSettings
	}
	routes, err := settings.open()
	if errors.Is(err, errNoRoutes) {
		return nil, nil
	}
	return routes, err
}

func checkDestination(ctx context.Context, route relay.Route) admin.Finding {
	finding := admin.Finding{Subject: string(admin.RouteOwner(route.Name)), Check: "destination", Severity: admin.OK, Detail: "it answers"}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if sink, ok := route.Sink.(interface{ Ping(context.Context) error }); !ok {
		finding.Detail = "the URL is valid; nothing more can be tried without sending"
	} else if err := sink.Ping(ctx); err != nil {
		finding.Severity, finding.Detail = admin.Failure, err.Error()
		finding.Remedy = "check that it is up, and the URL's host, credentials and TLS settings"
	}
	return finding
}

func printFindings(a *app, cmd *cobra.Command, findings []admin.Finding) (err error) {
	var failures int64
	table := cli.NewTable(cmd.OutOrStdout(), "SUBJECT", "CHECK", "RESULT", "DETAIL")
	for i, f := range findings {
		findings[i].Detail = cli.Redact(f.Detail)
		if table.Row(f.Subject, f.Check, f.Severity, findings[i].Detail); f.Remedy != "" {
			table.Row(" ", " ", " ", "remedy: "+f.Remedy)
		}
		if f.Severity == admin.Failure {
			failures++
		}
	}
	if a.json {
		err = cli.PrintJSON(cmd.OutOrStdout(), map[string]any{"findings": findings})
	} else {
		err = table.Flush()
	}
	if err == nil && failures > 0 {
		return cli.WithStatus(cli.ExitUnhealthy, errors.New(count(failures, "check")+" failed"))
	}
	return err
}
