package admin

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/postrider/postrider/internal/migrate"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Severity is how much a finding matters.
type Severity string

// The severities.
const (
	OK      Severity = "ok"
	Warning Severity = "warning" // it works, with a risk or a cost
	Failure Severity = "failure" // it does not work, or can lose messages
)

// A Finding is the result of one check.
type Finding struct {
	// Subject is the database or route that was checked.
	Subject  string   `json:"subject"`
	Check    string   `json:"check"`
	Severity Severity `json:"severity"`
	Detail   string   `json:"detail"`
	Remedy   string   `json:"remedy,omitempty"`
}

// Doctor checks each database's connection, durability, schema, permissions and
// cursors. The connected user must have the roles given, or else any one role.
func (a *Admin) Doctor(ctx context.Context, roles ...Role) ([]Finding, error) {
	for _, role := range roles {
		if !slices.Contains(Roles(), role) {
			return nil, invalid("the role %q is not one of %v", role, Roles())
		}
	}
	var findings []Finding
	for _, d := range a.databases {
		e := &examination{ctx: ctx, database: d, roles: roles}
		if e.check("connection", e.connection) {
			e.check("durability", e.durability)
			if e.check("schema", e.schema) {
				e.check("permissions", e.permissions)
				e.check("sequence", e.sequence)
				e.check("cursors", e.cursors)
			}
		}
		findings = append(findings, e.findings...)
	}
	return findings, ctx.Err()
}

type examination struct {
	ctx      context.Context
	database Database
	roles    []Role

	current  string
	findings []Finding
}

func (e *examination) found(severity Severity, detail, remedy string) {
	e.findings = append(e.findings, Finding{e.database.Name, e.current, severity, detail, remedy})
}

// check runs one check, which returns what to say if it finds nothing wrong. It
// reports whether there was no failure.
func (e *examination) check(name string, run func(*sqldb.Tx) (string, error)) bool {
	e.current = name
	before, fine := len(e.findings), ""
	err := sqldb.Of(e.database.Store).View(e.ctx, func(tx *sqldb.Tx) (err error) {
		fine, err = run(tx)
		return err
	})
	switch {
	case sqldb.State(err) == "42501" && name != "schema" && name != "connection":
		e.found(Warning, "not checked: "+err.Error(), "run the doctor as a viewer")
	case sqldb.State(err) == "42501":
		e.found(Failure, err.Error(), "apply what 'postrider grants' prints for this user's role")
	case err != nil:
		e.found(Failure, err.Error(), "check that the server is up, and the URL's host, database, user, password and sslmode")
	case len(e.findings) == before:
		e.found(OK, fine, "")
	}
	return !slices.ContainsFunc(e.findings[before:], func(f Finding) bool { return f.Severity == Failure })
}

func (e *examination) connection(tx *sqldb.Tx) (version string, err error) {
	err = tx.Row(tx.Pick(`SELECT 'PostgreSQL ' || current_setting('server_version')`, `SELECT 'SQLite ' || sqlite_version()`)).Scan(&version)
	return version, err
}

// A hazard is a condition in SQL that should be false.
type hazard struct {
	condition      string
	severity       Severity
	detail, remedy string
}

var hazards = map[sqldb.Dialect][]hazard{
	sqldb.Postgres: {
		{`current_setting('server_version_num')::int < 140000`, Failure,
			"the server is older than PostgreSQL 14", "upgrade the server"},
		{`pg_is_in_recovery()`, Failure,
			"this server is a standby, on which the log cannot be read in order", "point the URL at the primary"},
		{`current_setting('fsync') = 'off'`, Failure,
			"fsync is off: a power cut can lose committed messages", "ALTER SYSTEM SET fsync = on; SELECT pg_reload_conf()"},
		{`EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = '{schema}' AND relpersistence = 'u')`, Failure,
			"a table is unlogged: a crash empties it", "ALTER TABLE … SET LOGGED for each unlogged table of the schema"},
		{`current_setting('full_page_writes') = 'off'`, Warning,
			"full_page_writes is off: a power cut can corrupt pages on most file systems", "ALTER SYSTEM SET full_page_writes = on; SELECT pg_reload_conf()"},
		{`current_setting('synchronous_commit') = 'off'`, Warning,
			"synchronous_commit is off: Postrider's transactions raise it to local, but wait for no standby", "set synchronous_commit = on"},
		{`current_setting('synchronous_standby_names') = '' AND EXISTS (SELECT FROM pg_stat_replication)`, Warning,
			"every standby is asynchronous: a failover can lose messages that were already delivered", "set synchronous_standby_names"},
		{`current_setting('autovacuum') = 'off'`, Warning,
			"autovacuum is off: the tables of streams and routes will bloat", "ALTER SYSTEM SET autovacuum = on; SELECT pg_reload_conf()"},
		{`current_setting('max_prepared_transactions') <> '0' AND coalesce(current_setting('outbox.notify', true), '') = ''`, Warning,
			"prepared transactions are allowed, so appends do not wake an idle relay, which waits for its next poll",
			"set outbox.notify = on unless appenders use PREPARE TRANSACTION, and otherwise to off"},
	},
	sqldb.SQLite: {
		{`(SELECT synchronous FROM pragma_synchronous) < 2`, Failure,
			"synchronous is below FULL: a power cut can lose committed messages", "open the database with _pragma=synchronous(FULL)"},
		{`(SELECT journal_mode FROM pragma_journal_mode) <> 'wal'`, Warning,
			"the journal is not in WAL mode: readers and the writer block each other", "open the database with _pragma=journal_mode(WAL)"},
	},
}

func (e *examination) durability(tx *sqldb.Tx) (string, error) {
	for _, h := range hazards[tx.Dialect] {
		var present bool
		if err := tx.Row(`SELECT ` + h.condition).Scan(&present); err != nil {
			return "", err
		}
		if present {
			e.found(h.severity, h.detail, h.remedy)
		}
	}
	return "no setting weakens it", nil
}

func (e *examination) schema(tx *sqldb.Tx) (string, error) {
	version, err := migrate.Version(tx)
	if err != nil {
		return "", err
	}
	detail := fmt.Sprintf("%s is at version %d", tx.Schema, version)
	if latest := migrate.Latest(tx.DB); version < latest {
		e.found(Failure, fmt.Sprintf("%s, and this build needs %d", detail, latest), "run 'postrider migrate'")
	} else if version > latest {
		e.found(Warning, fmt.Sprintf("%s, and this build knows only %d", detail, latest), "upgrade this program")
	}
	return detail, nil
}

func (e *examination) permissions(tx *sqldb.Tx) (string, error) {
	if !tx.IsPostgres() {
		return "SQLite has no users", nil
	}
	var user string
	var super, owner bool
	err := tx.Row(`SELECT current_user, current_setting('is_superuser') = 'on',
		(SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'postrider.messages'::regclass)`).Scan(&user, &super, &owner)
	if err != nil {
		return "", err
	}
	if super {
		e.found(Warning, user+" is a superuser", "give each process its own user, with what 'postrider grants' prints")
		return "", nil
	}
	var has []string
	for _, role := range Roles() {
		missing, err := missingGrants(tx, role)
		if err != nil {
			return "", err
		}
		if role == RoleMigrator && !owner {
			missing = []string{"ownership of the tables"}
		}
		if len(missing) == 0 {
			has = append(has, string(role))
		} else if slices.Contains(e.roles, role) {
			e.found(Failure, fmt.Sprintf("as %s, %s lacks %s", role, user, strings.Join(missing, ", ")),
				fmt.Sprintf("apply what 'postrider grants %s --user %s' prints", role, user))
		}
	}
	if len(has) == 0 && len(e.roles) == 0 {
		e.found(Failure, user+" has no role's privileges in full", "apply what 'postrider grants' prints; --role shows what one role lacks")
	}
	return user + " can act as " + strings.Join(has, ", "), nil
}

func missingGrants(tx *sqldb.Tx, role Role) ([]string, error) {
	wanted := sqldb.NewSet("privilege text", "kind text", "object text")
	for _, g := range grants[role] {
		for object := range strings.FieldsSeq(g.objects) {
			for privilege := range strings.SplitSeq(g.privileges, ", ") {
				wanted.Add(privilege, g.kind, object)
			}
		}
	}
	return tx.Column[string](`SELECT privilege || ' on ' || object FROM {set} WHERE NOT CASE kind
		WHEN 'TABLE' THEN has_table_privilege('postrider.' || object, privilege)
		ELSE has_sequence_privilege('postrider.' || object, privilege) END`, wanted)
}

func (e *examination) sequence(tx *sqldb.Tx) (string, error) {
	if !tx.IsPostgres() {
		return "SQLite keeps it with the log", nil
	}
	// The sequence is read last, since a live one only rises.
	var used, drawn, cache int64
	err := tx.Row(`SELECT coalesce(greatest((SELECT max(position) FROM postrider.messages), (SELECT max(position) FROM postrider.routes)), 0)`).Scan(&used)
	if err == nil {
		// From PostgreSQL 18, pg_sequence_last_value would pass a missing privilege off as an unused sequence.
		err = tx.Row(`SELECT last_value - (NOT is_called)::integer, seqcache FROM postrider.positions, pg_sequence
			WHERE seqrelid = 'postrider.positions'::regclass`).Scan(&drawn, &cache)
	}
	if err != nil {
		return "", err
	}
	if drawn < used {
		e.found(Failure, fmt.Sprintf("the sequence is at %d, behind position %d of the log or a cursor, as after a copy without sequences", drawn, used),
			fmt.Sprintf("SELECT setval('%s.positions', %d)", tx.Schema, used))
	}
	if cache != 1 {
		e.found(Failure, fmt.Sprintf("the sequence caches %d values, so positions can be drawn out of order", cache),
			fmt.Sprintf("ALTER SEQUENCE %s.positions CACHE 1", tx.Schema))
	}
	return fmt.Sprintf("at %d, and no cursor is past it", drawn), nil
}

func (e *examination) cursors(tx *sqldb.Tx) (string, error) {
	err := tx.Query(func(rows *sql.Rows) error {
		var name, anchor string
		var stored []byte
		var cursor outbox.Cursor
		if err := rows.Scan(&name, &stored, &anchor); err != nil {
			return err
		}
		err := cursor.UnmarshalBinary(stored)
		if err == nil && anchor != cursor.EventID() {
			err = errors.New("the log no longer has the event at its cursor, as after a restore that lost commits")
		}
		if err != nil {
			e.found(Failure, fmt.Sprintf("route %s: %v", name, err),
				fmt.Sprintf("run 'postrider route rewind %s POSITION' with a position from before the loss", name))
		}
		return nil
	}, `SELECT name, cursor, coalesce((SELECT id FROM postrider.messages m WHERE m.position = r.position), '') FROM postrider.routes r ORDER BY name`)
	return "every route's cursor matches the log", err
}
