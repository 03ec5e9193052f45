package consumer

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"maps"
	"slices"

	"github.com/postrider/postrider/internal/sqldb"
)

// errRace ends a round that met an id which it had not found in the inbox.
var errRace = errors.New("another transaction recorded the same message")

// readInbox finds the items that were applied before. A version above its
// stream's is new, so it is not looked up; should its id be taken all the same,
// writeInbox fails, and the round is split until the item is alone.
func (r *round) readInbox() error {
	ids := sqldb.NewSet("id text")
	var old []*item
	for _, it := range r.items {
		l := r.lanes[it.laneKey]
		gated := l.stream && !r.config.Ungated
		if gated && it.Version <= l.version {
			old = append(old, it)
		} else if gated && len(r.items) > 1 && !r.effects {
			continue
		}
		ids.Add(it.ID)
	}
	if ids.Len() == 0 {
		return nil
	}
	found, err := r.tx.Column[string](sqldb.Hot+`SELECT t.id FROM `+r.tx.Probe("postrider.inbox", "t.id = s.id AND t.consumer = $1"), r.config.Name, ids)
	for _, id := range found {
		r.inInbox[id] = true
	}
	if old = slices.DeleteFunc(old, func(it *item) bool { return r.inInbox[it.ID] }); err != nil || len(old) == 0 {
		return err
	}

	versions := sqldb.NewSet("lane text", "ref bigint", "version bigint")
	for _, it := range old {
		versions.Add(it.laneKey, r.lanes[it.laneKey].ref, it.Version)
	}
	return r.tx.Query(func(rows *sql.Rows) error {
		var key, id string
		var version int64
		if err := rows.Scan(&key, &version, &id); err != nil {
			return err
		}
		r.lanes[key].noteApplied(version, id)
		return nil
	}, `SELECT s.lane, s.version, t.id FROM `+r.tx.Probe("postrider.inbox", "t.ref = s.ref AND t.version = s.version"), versions)
}

func (r *round) writeInbox() error {
	if len(r.recorded) == 0 {
		return nil
	}
	// Sorted, so that rounds which share messages with no stream cannot deadlock.
	slices.SortFunc(r.recorded, func(a, b *item) int { return cmp.Compare(a.ID, b.ID) })
	set := sqldb.NewSet("id text", "ref bigint", "version bigint")
	for _, it := range r.recorded {
		var ref any
		if l := r.lanes[it.laneKey]; l.stream && !r.config.Ungated {
			ref = l.ref
		}
		set.Add(it.ID, ref, it.Version)
	}
	_, err := r.tx.Exec(sqldb.Hot+`INSERT INTO postrider.inbox (consumer, id, ref, version, applied_at) SELECT $1, id, ref, version, {now} FROM {set}`,
		r.config.Name, set)
	if sqldb.IsBadData(err) {
		return errRace
	}
	if err != nil {
		return err
	}
	return r.noteSkipped(r.tx, r.skipped)
}

// noteSkipped remembers ignored types, so that a build which handles one shows as needing a rebuild.
func (c *Consumer) noteSkipped(tx *sqldb.Tx, skipped map[string]bool) error {
	if len(skipped) == 0 {
		return nil
	}
	types := sqldb.NewSet("type text")
	for _, eventType := range slices.Sorted(maps.Keys(skipped)) {
		types.Add(eventType)
	}
	_, err := tx.Exec(sqldb.Hot+`INSERT INTO postrider.skipped_types SELECT $1, type FROM {set} WHERE true ON CONFLICT DO NOTHING`, c.config.Name, types)
	return err
}

// expireInbox deletes the old ids that the gate also guards. It walks the
// primary key in short transactions, which spares each insert an index by time.
func (c *Consumer) expireInbox(ctx context.Context) error {
	for after := ""; ; {
		var last sql.NullString
		err := c.db.Update(ctx, func(tx *sqldb.Tx) error {
			err := tx.Row(`SELECT max(id) FROM (SELECT id FROM postrider.inbox WHERE id > $1 ORDER BY id LIMIT 10000) page`, after).Scan(&last)
			if err == nil && last.Valid {
				_, err = tx.Exec(`DELETE FROM postrider.inbox WHERE id > $1 AND id <= $2 AND consumer = $3
					AND ref IS NOT NULL AND applied_at < {now} - $4`, after, last.String, c.config.Name, c.config.InboxRetention.Microseconds())
			}
			return err
		})
		if after = last.String; err != nil || !last.Valid {
			return err
		}
	}
}
