package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"regexp"

	"github.com/postrider/postrider/internal/migrate"
	"github.com/postrider/postrider/internal/sqldb"
)

// Dialect is the kind of database behind a store.
type Dialect = sqldb.Dialect

// The dialects.
const (
	Postgres = sqldb.Postgres
	SQLite   = sqldb.SQLite
)

// Config holds a store's settings. The zero value is the defaults.
type Config struct {
	// Schema holds the tables, "postrider" by default. On SQLite it prefixes
	// their names. Stores with different schemas share nothing.
	Schema string
	// MaxPayloadBytes is the largest payload that Append takes, 1 MiB by default.
	MaxPayloadBytes int
	// ListenURL is a direct PostgreSQL connection on which idle readers hear of
	// new messages at once. Without it they poll. connect.Open sets it.
	ListenURL string
	// Listen does the same on another driver, where there is no ListenURL. Until
	// ctx ends, it calls wake for each notification on channel. pgxtx.NewStore sets it.
	Listen func(ctx context.Context, channel string, wake func())
}

// A Store is one installation of Postrider's tables. It is safe for concurrent use.
type Store struct {
	db     sqldb.DB
	config Config
	waker  waker
}

// NewPostgres returns a store on a lib/pq or pgx pool. It does not connect.
func NewPostgres(db *sql.DB, config Config) (*Store, error) { return newStore(db, Postgres, config) }

// NewSQLite returns a store on a SQLite pool, which should use WAL, a busy
// time-out and immediate transactions, as those of connect.Open do.
func NewSQLite(db *sql.DB, config Config) (*Store, error) { return newStore(db, SQLite, config) }

var schemaName = regexp.MustCompile(`^[a-z_][a-z0-9_]{0,39}$`)

func newStore(db *sql.DB, dialect Dialect, config Config) (*Store, error) {
	config.Schema = cmp.Or(config.Schema, "postrider")
	config.MaxPayloadBytes = cmp.Or(config.MaxPayloadBytes, DefaultMaxPayloadBytes)
	switch {
	case db == nil:
		return nil, errors.New("outbox: the database is nil")
	case !schemaName.MatchString(config.Schema):
		return nil, fmt.Errorf("outbox: Schema %q must be at most 40 of a-z, 0-9 and _, and not start with a digit", config.Schema)
	case config.MaxPayloadBytes < 0:
		return nil, errors.New("outbox: MaxPayloadBytes is negative")
	case (config.ListenURL != "" || config.Listen != nil) && dialect != Postgres:
		return nil, errors.New("outbox: ListenURL and Listen are for PostgreSQL only")
	case config.ListenURL != "":
		config.Listen = listenOn(config.ListenURL)
	}
	s := &Store{db: sqldb.DB{Pool: db, Dialect: dialect, Schema: config.Schema}, config: config}
	s.db = sqldb.Of(s)
	return s, nil
}

// DB returns the store's pool.
func (s *Store) DB() *sql.DB { return s.db.Pool }

// Dialect returns the kind of database.
func (s *Store) Dialect() Dialect { return s.db.Dialect }

// Schema returns the name under which the tables live.
func (s *Store) Schema() string { return s.db.Schema }

// Close closes the store's pool.
func (s *Store) Close() error { return s.db.Pool.Close() }

// Migrate creates or upgrades the tables. Any number of processes may call it
// at once, beside live writers.
func (s *Store) Migrate(ctx context.Context) error {
	if err := migrate.Up(ctx, s.db); err != nil {
		return fmt.Errorf("outbox: migrate: %w", err)
	}
	return nil
}

// MigrationSQL returns the script that leads from a schema version, 0 for an
// empty database, to this build's. Run it in one transaction.
func (s *Store) MigrationSQL(from int) string { return migrate.Script(s.db, max(from, 0)) }
