package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/user"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
)

// withAdmin makes a RunE that works on --db and every --also-db.
func (a *app) withAdmin(run func(cmd *cobra.Command, args []string, ops *admin.Admin) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		ops, closeAll, err := a.openAdmin()
		if err != nil {
			return err
		}
		defer closeAll()
		return withExitStatus(run(cmd, args, ops))
	}
}

func withExitStatus(err error) error {
	switch {
	case errors.Is(err, admin.ErrNotFound):
		return cli.WithStatus(cli.ExitNotFound, err)
	case errors.Is(err, admin.ErrInvalid):
		return cli.WithStatus(cli.ExitUsage, err)
	}
	return err
}

func (a *app) databases() []cli.Database {
	databases := []cli.Database{a.db}
	for _, text := range a.also {
		address, schema, _ := strings.Cut(text, "#")
		if db := (cli.Database{URL: address, Schema: cmp.Or(schema, a.db.Schema)}); !slices.Contains(databases, db) {
			databases = append(databases, db)
		}
	}
	return databases
}

// openAdmin does not connect.
func (a *app) openAdmin() (ops *admin.Admin, closeAll func(), err error) {
	var opened []admin.Database
	closeAll = func() {
		for _, d := range opened {
			_ = d.Store.Close()
		}
	}
	for i, db := range a.databases() {
		if i > 0 && !schemaName.MatchString(db.Schema) { // it may be the rest of a password
			err = cli.Usagef("also-db: what follows # must be a schema's name; percent-encode a # in a password")
			break
		}
		d := admin.Database{Name: databaseName(db)}
		if slices.ContainsFunc(opened, func(other admin.Database) bool { return other.Name == d.Name }) {
			d.Name = fmt.Sprintf("%s-%d", d.Name, i+1)
		}
		if d.Store, err = openExisting(db, outbox.Config{}); err != nil {
			break
		}
		opened = append(opened, d)
	}
	if err == nil {
		ops, err = admin.New(opened...)
	}
	if err == nil {
		ops, err = ops.As(a.actor()).In(a.only)
	}
	if err != nil {
		closeAll()
		return nil, nil, withExitStatus(err)
	}
	return ops, closeAll, nil
}

var schemaName = regexp.MustCompile(`^\w+$`)

// databaseName is the database's or the file's name, and the schema unless that is the default.
func databaseName(db cli.Database) string {
	name := "postgres"
	if parsed, err := url.Parse(strings.TrimSpace(db.URL)); err == nil && len(parsed.Opaque+parsed.Path) > 1 {
		name = path.Base(parsed.Opaque + parsed.Path)
	}
	if db.Schema != "postrider" {
		name += "#" + db.Schema
	}
	return name
}

// actor is the name under which actions are recorded.
func (a *app) actor() string {
	name := "unknown"
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	host, _ := os.Hostname()
	return cmp.Or(a.operator, name+"@"+host)
}

// completeOwners completes the name of a route or a consumer from the database.
func (a *app) completeOwners(routes bool) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) (names []cobra.Completion, _ cobra.ShellCompDirective) {
		if _, err := cli.LoadSettings(cmd); err == nil && len(args) == 0 {
			_ = a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
				owners, err := ops.Owners(cmd.Context())
				for _, owner := range owners {
					if owner.IsRoute() == routes {
						names = append(names, cli.Text(owner.Name()))
					}
				}
				return err
			})(cmd, args)
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}
