package consumer

import (
	"context"
	"errors"
	"regexp"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/internal/sqldb"
)

// errBlamed ends a round in which a message failed. The failure stays with the
// message, so the next round holds it without running its handlers again.
var errBlamed = errors.New("a message failed")

// badData is a failure that some message caused, though it is not known which.
type badData struct{ error }

func (e badData) Unwrap() error { return e.error }

func causedByData(err error) bool {
	_, bad := errors.AsType[badData](err)
	_, badValue := errors.AsType[rows.BadValue](err)
	return bad || badValue || refusesData(err)
}

// refusesData reports whether the database has refused some value. A trigger may
// do so with a state of its own, which is in none of PostgreSQL's classes.
func refusesData(err error) bool {
	state := sqldb.State(err)
	return sqldb.IsBadData(err) || state != "" && !postgresClass.MatchString(state)
}

var postgresClass = regexp.MustCompile(`^([023].|4[024]|5[3-8]|72|F0|HV|XX)`)

// isolate commits items in one transaction if it can, and otherwise in halves, so that
// a bad message leaves no partial effect and the others commit. It needs no
// savepoints, and so costs nothing while nothing fails.
func isolate(ctx context.Context, items []*item, commit func([]*item) error) error {
	for tries := 1; ; tries++ {
		err := commit(items)
		if err == nil {
			return nil
		}
		bad := causedByData(err)
		again := errors.Is(err, errBlamed) || errors.Is(err, errRace) || sqldb.IsContention(err) || sqldb.IsStaleStatement(err)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, errFrozen):
			tries = 0
			retry.Sleep(ctx, 10*time.Millisecond)
		case (bad || again) && len(items) > 1:
			if err := isolate(ctx, items[:len(items)/2], commit); err != nil {
				return err
			}
			items, tries = items[len(items)/2:], 0
		case bad && items[0].failure == nil:
			items[0].failure = err
		case !again || tries > 3:
			return err
		}
	}
}
