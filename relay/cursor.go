package relay

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// saveEvery bounds both the cursor writes and what a crash sends again.
const saveEvery = 100 * time.Millisecond

func encode(cursor outbox.Cursor) []byte {
	data, _ := cursor.MarshalBinary() // never fails
	return data
}

func (t *term) unsaved() bool { return t.cursorMoved || t.accepted != t.counted }

// save writes the cursor if need be. It reports false if the term ended first.
func (t *term) save() bool {
	if !t.unsaved() {
		return true
	}
	if !t.write(t.saveCursor) {
		return false
	}
	t.cursorMoved, t.counted, t.savedAt = false, t.accepted, time.Now()
	return true
}

func (t *term) saveCursor(tx *sqldb.Tx) error {
	if intact, err := inLog(tx, t.cursor); !intact {
		return cmp.Or(err, outbox.ErrLogRewound)
	}
	_, err := tx.Exec(`UPDATE postrider.routes SET cursor = $2, position = $3, settled = $4, sent = sent + $5, saved_at = {now},
		rate = `+sqldb.Rate("saved_at", "$5")+` WHERE name = $1`,
		t.Name, encode(t.cursor), t.cursor.Position(), t.cursor.Settled(), t.accepted-t.counted)
	return err
}

// inLog reports whether the event on which a cursor rests is still there, or
// was taken by retention.
func inLog(tx *sqldb.Tx, cursor outbox.Cursor) (intact bool, err error) {
	err = tx.Row(`SELECT coalesce((SELECT id = $2 FROM postrider.messages WHERE position = $1), position >= $1) FROM postrider.pruned`,
		cursor.Position(), cursor.EventID()).Scan(&intact)
	return intact, err
}

// checkLog starts a term. It reports commits that were read in an earlier one and
// are now gone, and fails if the saved cursor rests on a lost one too.
func (t *term) checkLog() error {
	var savedIntact, furthestIntact bool
	err := t.fenced(t.working, func(tx *sqldb.Tx) (err error) {
		if t.holding, err = t.owner.Any(tx); err != nil {
			return err
		}
		if savedIntact, err = inLog(tx, t.cursor); err != nil {
			return err
		}
		if furthestIntact, err = inLog(tx, t.furthest); err != nil || savedIntact && furthestIntact {
			return err
		}
		return t.recordLoss(tx)
	})
	switch {
	case err != nil:
		return err
	case !savedIntact:
		t.furthest = outbox.Cursor{} // reported once is enough
		return outbox.Permanent(fmt.Errorf("%w; the saved cursor rests on event %q at position %d, so rewind the route to a position that the log still has",
			outbox.ErrLogRewound, t.cursor.EventID(), t.cursor.Position()))
	case !furthestIntact:
		t.logLoss()
	}
	t.furthest = t.cursor
	return nil
}

// checkFurthest is checkLog for a process that led and now stands by. The new
// leader never read the lost commits, and so cannot miss them.
func (r *runner) checkFurthest(ctx context.Context) error {
	if r.furthest.Position() == 0 {
		return nil
	}
	var intact bool
	err := r.db.Update(ctx, func(tx *sqldb.Tx) (err error) {
		if intact, err = inLog(tx, r.furthest); err != nil || intact {
			return err
		}
		if err := tx.Guard(r.config.Lease); err != nil { // it locks the row that the leader writes
			return err
		}
		return r.recordLoss(tx)
	})
	if err != nil {
		return err
	}
	if !intact {
		r.logLoss()
	}
	r.furthest = outbox.Cursor{}
	return nil
}

func (r *runner) recordLoss(tx *sqldb.Tx) error {
	_, err := tx.Exec(`UPDATE postrider.routes SET rewound_at = {now} WHERE name = $1`, r.Name)
	return err
}

func (r *runner) logLoss() {
	r.log.Error("the log has gone backwards: the database lost commits that may already have been sent; going on from the saved cursor",
		"lost_event", r.furthest.EventID(), "lost_position", r.furthest.Position())
}
