package consumer

import (
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A stream is erased from its beginning, so a tombstone stands for every version
// up to its own. It therefore waits for no gap and behind no dead letter, and
// those versions are stale from the moment that it arrives.

// hasErased reports whether another tombstone stands for the item.
func (l *lane) hasErased(it *item) bool {
	if it.Erased {
		return l.stream && !it.stored && it.Version <= l.erased
	}
	return l.stream && it.Version <= max(l.erased, l.erasing)
}

// eraseHeld deletes the held messages, with their error texts, that the round's
// new tombstones stand for. One whose effect is claimed is only blanked, and keeps its place.
func (r *round) eraseHeld() error {
	var tombstones []*outbox.Message
	set := sqldb.NewSet("lane text", "version bigint")
	for _, it := range r.items {
		if l := r.lanes[it.laneKey]; it.Erased && !it.stored && !l.hasErased(it) && it.Version == l.erasing {
			set.Add(l.key, it.Version)
			tombstones, l.moved = append(tombstones, it.Message), true
		}
	}
	if set.Len() == 0 {
		return nil
	}
	_, err := r.tx.Exec(`DELETE FROM postrider.held WHERE seq IN (SELECT t.seq FROM `+
		r.tx.Probe("postrider.held", "t.owner = $1 AND t.lane = s.lane AND t.version <= s.version AND t.reason <> 'running'")+`)`, string(r.owner), set)
	if err != nil || !r.effects {
		return err
	}
	return r.owner.Erase(r.tx, tombstones)
}

// eraseLoose blanks the held messages with no stream that a tenant's tombstone stands for.
func (r *round) eraseLoose() error {
	for _, it := range r.recorded {
		if !it.Erased || it.HasStream() || it.Type != outbox.TombstoneType {
			continue
		}
		lanes, err := r.owner.EraseLoose(r.tx, it.Message)
		if err == nil {
			err = r.wakeLanes(lanes)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
