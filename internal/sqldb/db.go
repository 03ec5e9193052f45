// Package sqldb lets logic be written once for PostgreSQL and SQLite.
// Statements are written for PostgreSQL and the schema "postrider", and
// [DB.Rewrite] translates them.
package sqldb

import (
	"database/sql"
	"hash/fnv"
	"regexp"
	"strings"
	"sync"
	"time"
)

// Dialect is a kind of database.
type Dialect string

// The dialects.
const (
	Postgres Dialect = "postgres"
	SQLite   Dialect = "sqlite"
)

// The bits of messages.flags.
const (
	FlagBaseline = 1 << iota
	FlagErased
	FlagImported
)

// Hot begins a statement that is worth keeping prepared, and whose plan cannot go bad.
const Hot = "/* hot */ "

// DB is one installation's tables in a database.
type DB struct {
	Pool    *sql.DB
	Dialect Dialect
	Schema  string
	// Timeout is how long the server may leave one statement unanswered before
	// its transaction is given up. Zero means no limit.
	Timeout time.Duration
}

// Installation is what *outbox.Store tells about itself.
type Installation interface {
	DB() *sql.DB
	Dialect() Dialect
	Schema() string
}

// Of returns the tables of an *outbox.Store.
func Of(store Installation) DB {
	return DB{Pool: store.DB(), Dialect: store.Dialect(), Schema: store.Schema(), Timeout: 30 * time.Second}
}

// WithTimeout returns a copy of db with another Timeout.
func (db DB) WithTimeout(timeout time.Duration) DB {
	db.Timeout = timeout
	return db
}

// IsPostgres reports whether the database is PostgreSQL.
func (db DB) IsPostgres() bool { return db.Dialect == Postgres }

// Pick returns the text for db's dialect.
func (db DB) Pick(postgres, sqlite string) string {
	if db.IsPostgres() {
		return postgres
	}
	return sqlite
}

type statementKey struct {
	dialect       Dialect
	schema, query string
}

var (
	rewritten   sync.Map // statementKey → string
	anyOfList   = regexp.MustCompile(`= ANY\((\$\d+)\)`)
	placeholder = regexp.MustCompile(`\$(\d+)(::\w+)?`)
)

// Rewrite translates a statement. It understands
//
//	postrider.name   a table or function of this installation
//	{schema}         the installation's bare name
//	{now}            the database's clock, in microseconds since 1970
//	= ANY($1)        membership in a []string or []int64 argument
//	$1::type, FOR UPDATE, greatest, least
//
// Results are cached, so values belong in arguments and never in the text.
func (db DB) Rewrite(query string) string {
	key := statementKey{db.Dialect, db.Schema, query}
	if text, ok := rewritten.Load(key); ok {
		return text.(string)
	}
	if db.IsPostgres() {
		query = strings.NewReplacer("postrider.", `"`+db.Schema+`".`, "{schema}", db.Schema,
			"{now}", "(extract(epoch FROM statement_timestamp()) * 1000000)::bigint").Replace(query)
	} else {
		query = anyOfList.ReplaceAllString(query, "IN (SELECT value FROM json_each($1))")
		query = placeholder.ReplaceAllString(query, "?$1")
		query = strings.NewReplacer("postrider.", db.Schema+"_", "{schema}", db.Schema,
			"{now}", "CAST(unixepoch('subsec') * 1000000 AS INTEGER)",
			" FOR UPDATE SKIP LOCKED", "", " FOR UPDATE", "", "greatest(", "max(", "least(", "min(").Replace(query)
	}
	rewritten.Store(key, query)
	return query
}

// Probe returns a FROM clause that joins each row s of the statement's [Set] to
// the rows t of table that meet the condition, through an index. A plain join
// would let stale statistics choose a plan that is quadratic in the batch.
func (db DB) Probe(table, condition string) string {
	return db.Pick(
		"{set} CROSS JOIN LATERAL (SELECT * FROM "+table+" t WHERE "+condition+" OFFSET 0) t",
		"{set} CROSS JOIN "+table+" t ON "+condition)
}

// ProbeFirst is Probe for at most limit rows t of each s, the first by order.
func (db DB) ProbeFirst(table, condition, order, limit string) string {
	first := " FROM " + table + " t WHERE " + condition + " ORDER BY " + order + " LIMIT " + limit
	return db.Pick(
		"{set} CROSS JOIN LATERAL (SELECT *"+first+") t",
		"{set} CROSS JOIN "+table+" t ON t.rowid IN (SELECT t.rowid"+first+")")
}

// LockKey returns an advisory lock's key for a name within this installation.
func (db DB) LockKey(name string) int64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(db.Schema + "/" + name))
	return int64(h.Sum64() >> 1)
}

// Rate returns the new value of a column "rate", in messages a second, given the
// time of its last update and the messages since. It decays over ten seconds.
func Rate(updatedAt, messages string) string {
	return "CASE WHEN rate < 1e-6 THEN 0 ELSE rate * exp(greatest(-30, (coalesce(" + updatedAt + ", 0) - {now}) / 1e7)) END + " +
		messages + "::bigint / 10.0"
}

// Time converts a stored time, in microseconds since 1970. NULL is the zero time.
func Time(micros sql.NullInt64) time.Time {
	if !micros.Valid {
		return time.Time{}
	}
	return time.UnixMicro(micros.Int64).UTC()
}
