package consumer

import (
	"database/sql"
	"maps"
	"slices"

	"github.com/postrider/postrider/internal/held"
)

// openFromBaselines starts each stream that waits for a baseline from the first
// one that is now held. The baseline covers the events before it, which are dropped.
func (r *round) openFromBaselines() error {
	var waiting []string
	for _, l := range r.sorted {
		if l.version == 0 && (l.waitsOn == held.NoBaseline || len(l.front) > 0 && l.front[0].Reason == held.NoBaseline) {
			waiting = append(waiting, l.key)
		}
	}
	if len(waiting) == 0 {
		return nil
	}
	var opened []string
	err := r.tx.Query(func(rows *sql.Rows) error {
		var key string
		var version int64
		if err := rows.Scan(&key, &version); err != nil {
			return err
		}
		r.lanes[key].jumpTo(version - 1)
		opened = append(opened, key)
		return nil
	}, `SELECT lane, min(version) FROM postrider.held WHERE owner = $1 AND lane = ANY($2) AND type = ANY($3) AND version > 1 GROUP BY lane`,
		string(r.owner), waiting, slices.Concat(slices.Collect(maps.Values(r.opening))...))
	if err != nil || len(opened) == 0 {
		return err
	}
	// They need no more than a turn: the gate will find them stale.
	_, err = r.owner.Wake(r.tx, opened)
	r.woken = append(r.woken, opened...)
	return err
}

// jumpTo moves a lane past versions that it will never apply.
func (l *lane) jumpTo(version int64) {
	l.version, l.moved, l.waitsAt, l.waitsOn = max(l.version, version), true, 0, ""
}
