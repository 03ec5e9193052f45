package relay

import (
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
	changed, err := tx.Exec(`UPDATE postrider.routes SET cursor = $2, position = $3, settled = $4, sent = sent + $5, saved_at = {now},
		rate = `+sqldb.Rate("saved_at", "$5")+` WHERE name = $1 AND $6 = coalesce((SELECT id FROM postrider.messages WHERE position = $3), '')`,
		t.Name, encode(t.cursor), t.cursor.Position(), t.cursor.Settled(), t.accepted-t.counted, t.cursor.EventID())
	if err == nil && changed == 0 {
		return outbox.ErrLogRewound
	}
	return err
}

func eventAt(tx *sqldb.Tx, position int64) (id string, err error) {
	err = tx.Row(`SELECT coalesce((SELECT id FROM postrider.messages WHERE position = $1), '')`, position).Scan(&id)
	return id, err
}

// checkLog reports commits that were read in an earlier term and are now gone.
// It fails if the saved cursor rests on a lost one too.
func (t *term) checkLog() error {
	var atSaved, atFurthest string
	err := t.fenced(t.working, func(tx *sqldb.Tx) (err error) {
		if t.holding, err = t.owner.Any(tx); err != nil {
			return err
		}
		if atSaved, err = eventAt(tx, t.cursor.Position()); err != nil {
			return err
		}
		if atFurthest, err = eventAt(tx, t.furthest.Position()); err != nil {
			return err
		}
		if atFurthest == "" && t.furthest.Position() < t.cursor.Position() {
			atFurthest = t.furthest.EventID() // pruned since another leader passed it
		}
		if atSaved != t.cursor.EventID() || atFurthest != t.furthest.EventID() {
			_, err = tx.Exec(`UPDATE postrider.routes SET rewound_at = {now} WHERE name = $1`, t.Name)
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case atSaved != t.cursor.EventID():
		return outbox.Permanent(fmt.Errorf("%w; the saved cursor rests on event %q at position %d, so rewind the route to a position that the log still has",
			outbox.ErrLogRewound, t.cursor.EventID(), t.cursor.Position()))
	case atFurthest != t.furthest.EventID():
		t.log.Error("the log has gone backwards: the database lost commits that may already have been sent; going on from the saved cursor",
			"lost_event", t.furthest.EventID(), "lost_position", t.furthest.Position(), "saved_position", t.cursor.Position())
	}
	t.furthest = t.cursor
	return nil
}
