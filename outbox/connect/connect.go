// Package connect opens a store from a URL, with the settings that Postrider is
// tested on. It links lib/pq and a SQLite that needs no cgo.
package connect

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	_ "modernc.org/sqlite" // registers the driver

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Open returns a store on "postgres://…" or "sqlite:PATH". It does not connect
// or migrate. No error repeats the URL, which may hold a password.
//
// With no sslmode, TLS is required unless the server is on this machine.
func Open(databaseURL string, config outbox.Config) (*outbox.Store, error) {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(databaseURL), ":")
	open, newStore := openSQLite, outbox.NewSQLite
	switch strings.ToLower(scheme) {
	case "sqlite":
	case "postgres", "postgresql":
		rest = sqldb.WithLocalSSLMode("postgres:" + rest)
		open, newStore = openPostgres, outbox.NewPostgres
		config.ListenURL = cmp.Or(sqldb.WithLocalSSLMode(config.ListenURL), rest)
	default:
		return nil, errors.New(`the database URL must start with "postgres://" or "sqlite:"`)
	}
	db, err := open(rest)
	if err != nil {
		return nil, fmt.Errorf("the database URL: %w", err)
	}
	store, err := newStore(db, config)
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return store, nil
}

// queryOption is what other programs read as an option. Here it would become
// part of the name, and so open another file.
var queryOption = regexp.MustCompile(`\?\w+=`)

func openSQLite(path string) (*sql.DB, error) {
	path = strings.TrimPrefix(path, "//")
	if path == "" || path == ":memory:" {
		return nil, errors.New("sqlite: needs the path of a file, as in sqlite:outbox.db")
	}
	if queryOption.MatchString(path) {
		return nil, errors.New(`sqlite: takes a path, and no options after "?"`)
	}
	// The driver's own error would name neither the folder nor the cause.
	if _, err := os.Stat(filepath.Dir(path)); err != nil {
		return nil, fmt.Errorf("the file's folder: %w", err)
	}
	// An immediate transaction waits for the write lock. A deferred one that has
	// read would fail on meeting another writer. secure_delete zeroes what an
	// erasure makes a consumer delete.
	db, err := sql.Open("sqlite", "file:"+(&url.URL{Path: path}).EscapedPath()+"?_txlock=immediate&_time_format=sqlite"+
		"&_pragma=busy_timeout(20000)&_pragma=journal_mode(WAL)&_pragma=synchronous(FULL)&_pragma=foreign_keys(1)"+
		"&_pragma=secure_delete(1)")
	if err == nil {
		db.SetMaxIdleConns(8)
	}
	return db, err
}
