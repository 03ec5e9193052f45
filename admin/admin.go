// Package admin is what an operator sees and does, for the terminal, the web
// console and your own tools. It reads and writes only Postrider's tables, which
// running relays and consumers watch, so it needs none of their code.
//
// To look: [Admin.Status], [Admin.TraceMessage], [Admin.TraceStream], [Admin.Held],
// [Admin.Causes], [Admin.Gaps], [Admin.Tail] and [Admin.Doctor]. To act:
// [Admin.Retry], [Admin.Discard], [Admin.RetryGaps], [Admin.SkipGap], [Admin.Pause],
// [Admin.Resume], [Admin.Rewind], [Admin.SkipTo], [Admin.RemoveRoute] and
// [Admin.Rebuild]. Every act is recorded, and [Admin.Actions] lists the record.
//
// Text in the results comes from users and brokers. Escape it for wherever it is shown.
package admin

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

var (
	// ErrNotFound is matched by the error for something named that does not exist.
	ErrNotFound = errors.New("not found")
	// ErrInvalid is matched by the error for a request that is incomplete or ambiguous.
	ErrInvalid = errors.New("invalid request")
)

type kindError struct {
	kind error
	text string
}

func (e kindError) Error() string { return e.text }
func (e kindError) Unwrap() error { return e.kind }

func notFound(format string, args ...any) error {
	return kindError{ErrNotFound, fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error {
	return kindError{ErrInvalid, fmt.Sprintf(format, args...)}
}

// checkText refuses what PostgreSQL cannot compare or store.
func checkText(texts ...string) error {
	for _, text := range texts {
		if !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
			return invalid("%q must be UTF-8 with no NUL", text)
		}
	}
	return nil
}

// checkStream checks a filter's "tenant/type/id", which may be empty.
func checkStream(text string) error {
	if _, err := outbox.ParseStream(text); err != nil && text != "" {
		return invalid("%v", err)
	}
	return checkText(text)
}

// A Database is a store, and the name by which results refer to it.
type Database struct {
	// Name is the store's schema by default.
	Name  string
	Store *outbox.Store
}

// view runs fn on one snapshot of the database.
func (d Database) view(ctx context.Context, fn func(*sqldb.Tx) error) error {
	return d.explain(sqldb.Of(d.Store).Survey(ctx, fn))
}

func (d Database) explain(err error) error {
	if _, ours := errors.AsType[kindError](err); err == nil || ours {
		return err
	}
	return fmt.Errorf("database %s: %w", d.Name, err)
}

// Admin works on one or more databases. It is safe for concurrent use.
type Admin struct {
	databases []Database
	actor     string
}

// New returns an Admin. Give it the databases of the consumers as well as that
// of the log they follow: lag and traces need both.
func New(databases ...Database) (*Admin, error) {
	if len(databases) == 0 {
		return nil, errors.New("admin: no database is given")
	}
	a := &Admin{actor: "unknown"}
	for _, d := range databases {
		if d.Store == nil {
			return nil, errors.New("admin: a database's Store is nil")
		}
		d.Name = cmp.Or(d.Name, d.Store.Schema())
		if slices.ContainsFunc(a.databases, func(other Database) bool { return other.Name == d.Name }) {
			return nil, fmt.Errorf("admin: two databases have the Name %q", d.Name)
		}
		a.databases = append(a.databases, d)
	}
	return a, nil
}

// As returns an Admin whose actions are recorded under an operator's name.
func (a *Admin) As(actor string) *Admin {
	return &Admin{databases: a.databases, actor: cmp.Or(actor, a.actor)}
}

// In returns an Admin that works on one of the databases, or on all if name is empty.
func (a *Admin) In(name string) (*Admin, error) {
	if name == "" {
		return a, nil
	}
	for _, d := range a.databases {
		if d.Name == name {
			return &Admin{databases: []Database{d}, actor: a.actor}, nil
		}
	}
	return nil, notFound("there is no database named %q", name)
}

// viewEach reads each database in turn.
func (a *Admin) viewEach(ctx context.Context, fn func(Database, *sqldb.Tx) error) error {
	for _, d := range a.databases {
		if err := d.view(ctx, func(tx *sqldb.Tx) error { return fn(d, tx) }); err != nil {
			return err
		}
	}
	return nil
}

// A Page is a part of a list. The zero value is the first 100, and Limit is at most 10,000.
type Page struct{ Offset, Limit int }

const maxLimit = 10_000

func checkLimit(limit int) (int, error) {
	if limit < 0 || limit > maxLimit {
		return 0, invalid("the limit must be from 1 to %d", maxLimit)
	}
	return cmp.Or(limit, 100), nil
}

// paged cuts a page out of the databases' lists laid end to end. count and read
// see the same rows, and read adds its own to the result.
func (a *Admin) paged(ctx context.Context, page Page, count func(*sqldb.Tx) (int, error), read func(Database, *sqldb.Tx, Page) error) (total int, err error) {
	if page.Offset < 0 {
		return 0, invalid("the offset is negative")
	}
	if page.Limit, err = checkLimit(page.Limit); err != nil {
		return 0, err
	}
	err = a.viewEach(ctx, func(d Database, tx *sqldb.Tx) error {
		n, err := count(tx)
		if err == nil && page.Offset < n && page.Limit > 0 {
			err = read(d, tx, page)
			page.Limit -= min(page.Limit, n-page.Offset)
		}
		page.Offset, total = max(page.Offset-n, 0), total+n
		return err
	})
	return total, err
}

// stored scans a stored time. NULL is the zero time.
type stored struct{ into *time.Time }

func (s stored) Scan(value any) error {
	var micros sql.NullInt64
	err := micros.Scan(value)
	*s.into = sqldb.Time(micros)
	return err
}
