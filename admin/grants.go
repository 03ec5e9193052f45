package admin

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lib/pq"
)

// A Role is a job, for which a PostgreSQL user needs certain privileges.
type Role string

// The roles.
const (
	RoleMigrator Role = "migrator" // owns the schema; also imports and erases
	RoleAppender Role = "appender" // a service that appends
	RoleRelay    Role = "relay"
	RolePruner   Role = "pruner" // a relay with retention needs this too
	RoleConsumer Role = "consumer"
	RoleViewer   Role = "viewer"   // status, trace, tail and a read-only console
	RoleOperator Role = "operator" // a viewer who also retries, discards, pauses and rewinds
)

// Roles returns every role.
func Roles() []Role {
	return []Role{RoleMigrator, RoleAppender, RoleRelay, RolePruner, RoleConsumer, RoleViewer, RoleOperator}
}

// A grant is privileges, separated by commas, on tables or on a sequence.
type grant struct {
	privileges string
	kind       string
	objects    string
}

const readWrite = "SELECT, INSERT, UPDATE, DELETE"

var viewerGrants = []grant{
	{"SELECT", "TABLE", "migrations streams messages pruned routes held discards consumers applied inbox gaps skipped_types revisions rebuilds actions"},
	{"SELECT", "SEQUENCE", "positions"},
}

var grants = map[Role][]grant{
	RoleAppender: {
		{"SELECT", "TABLE", "migrations erased_tenants"},
		{"SELECT, INSERT, UPDATE", "TABLE", "streams backfills"},
		{"SELECT, INSERT, DELETE", "TABLE", "snapshots"},
		{"SELECT, INSERT", "TABLE", "messages"},
		{"USAGE", "SEQUENCE", "positions"},
		{"SELECT", "SEQUENCE", "wake_until"},
	},
	RoleRelay: {
		{"SELECT", "TABLE", "migrations streams messages pruned"},
		{"SELECT", "TABLE", "consumers applied inbox gaps skipped_types revisions rebuilds"}, // for its metrics
		{"SELECT, INSERT, UPDATE", "TABLE", "routes"},
		{readWrite, "TABLE", "held"},
		{"SELECT, INSERT", "TABLE", "discards"},
		{"SELECT, UPDATE", "SEQUENCE", "wake_until"},
	},
	RolePruner: {
		{"SELECT", "TABLE", "migrations streams routes snapshots"},
		{"SELECT, DELETE", "TABLE", "messages"},
		{"SELECT, UPDATE", "TABLE", "pruned"},
		{"INSERT", "TABLE", "actions"},
	},
	RoleConsumer: {
		{"SELECT", "TABLE", "migrations"},
		{"SELECT, INSERT, UPDATE", "TABLE", "consumers applied"},
		{readWrite, "TABLE", "inbox held gaps"},
		{"SELECT, INSERT", "TABLE", "discards"},
		{readWrite, "TABLE", "skipped_types revisions rebuilds shadow_versions shadow_backlog"},
	},
	RoleViewer: viewerGrants,
	RoleOperator: slices.Concat(viewerGrants, []grant{
		{"UPDATE, DELETE", "TABLE", "routes held"},
		{"UPDATE", "TABLE", "consumers gaps"},
		{"INSERT, UPDATE", "TABLE", "rebuilds"},
		{"INSERT", "TABLE", "actions"},
	}),
}

// Grants returns the SQL that gives an existing PostgreSQL user a role in a
// schema. The migrator's is run before the first migration, and the others after it.
func Grants(schema string, role Role, user string) (string, error) {
	if !slices.Contains(Roles(), role) {
		return "", invalid("the role %q is not one of %v", role, Roles())
	}
	if user == "" {
		return "", invalid("the user's name is empty")
	}
	schema, user = pq.QuoteIdentifier(schema), pq.QuoteIdentifier(user)
	if role == RoleMigrator {
		return fmt.Sprintf("CREATE SCHEMA IF NOT EXISTS %s AUTHORIZATION %s;\n", schema, user), nil
	}
	var script strings.Builder
	// The functions run with their caller's privileges, and so add none.
	fmt.Fprintf(&script, "GRANT USAGE ON SCHEMA %s TO %s;\nGRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA %[1]s TO %[2]s;\n", schema, user)
	if role == RoleConsumer { // for a rebuild's shadow tables
		fmt.Fprintf(&script, "GRANT CREATE ON SCHEMA %s TO %s;\n", schema, user)
	}
	for _, g := range grants[role] {
		objects := schema + "." + strings.ReplaceAll(g.objects, " ", ", "+schema+".")
		fmt.Fprintf(&script, "GRANT %s ON %s %s TO %s;\n", g.privileges, g.kind, objects, user)
	}
	return script.String(), nil
}
