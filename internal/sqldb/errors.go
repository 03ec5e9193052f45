package sqldb

import (
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// State returns PostgreSQL's SQLSTATE for err, from lib/pq or pgx, or "".
func State(err error) string {
	var e interface{ SQLState() string }
	if errors.As(err, &e) {
		return e.SQLState()
	}
	return ""
}

// SQLite's result codes.
const (
	sqliteBusy       = 5
	sqliteLocked     = 6
	sqliteIOErr      = 10
	sqliteFull       = 13
	sqliteTooBig     = 18
	sqliteConstraint = 19
	sqliteMismatch   = 20
)

func hasSQLiteCode(err error, codes ...int) bool {
	var e interface{ Code() int }
	return errors.As(err, &e) && strings.Contains(fmt.Sprintf("%T", e), "sqlite") && slices.Contains(codes, e.Code()&0xff)
}

func hasState(err error, prefixes ...string) bool {
	state := State(err)
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(state, prefix) })
}

// isReadOnly covers a write on a standby, and BEGIN READ WRITE there.
func isReadOnly(err error) bool { return hasState(err, "25006", "0A000") }

// IsContention reports a deadlock, a serialization failure or a lock time-out.
func IsContention(err error) bool {
	return hasState(err, "40", "55P03") || hasSQLiteCode(err, sqliteBusy, sqliteLocked)
}

// IsUnavailable reports whether the database itself says that err has nothing to
// do with the statement's data: contention, shutdown, failover or lack of room.
func IsUnavailable(err error) bool {
	return IsContention(err) || hasState(err, "08", "25006", "53", "57P", "58") ||
		hasSQLiteCode(err, sqliteIOErr, sqliteFull) || errors.Is(err, driver.ErrBadConn)
}

// IsBadData reports whether a value was refused by a type, constraint or trigger.
func IsBadData(err error) bool {
	return hasState(err, "21", "22", "23", "27", "44", "54", "P0") ||
		hasSQLiteCode(err, sqliteTooBig, sqliteConstraint, sqliteMismatch)
}

// IsStaleStatement reports a prepared statement that was discarded, or whose result has changed.
func IsStaleStatement(err error) bool { return hasState(err, "26000", "0A000") }

// IsAborted reports a statement refused because an earlier one had failed.
func IsAborted(err error) bool { return hasState(err, "25P02") }

// ErrNotMigrated is added to an error that says a table or function is missing.
var ErrNotMigrated = errors.New("have the migrations been run on this database and schema?")

// Explain adds the likely remedy to an error that a new user will meet.
func Explain(err error) error {
	if err != nil && (hasState(err, "3F000", "42P01") || strings.Contains(err.Error(), "no such table")) {
		return fmt.Errorf("%w (%w)", err, ErrNotMigrated)
	}
	return err
}
