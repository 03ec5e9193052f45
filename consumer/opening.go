package consumer

import (
	"database/sql"
	"maps"
	"slices"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// openFromBaselines starts each stream that waits for a baseline from the first
// one that is now held. The baseline covers the events before it, which are dropped.
func (r *round) openFromBaselines() error {
	var waiting []string
	for _, l := range r.sorted {
		if l.unopened() && (l.waitsOn == held.NoBaseline || len(l.front) > 0 && l.front[0].Reason == held.NoBaseline) {
			waiting = append(waiting, l.key)
		}
	}
	if len(waiting) == 0 {
		return nil
	}
	var opened []string
	met := map[string]bool{}
	err := r.tx.Query(func(rows *sql.Rows) error {
		var key string
		var first outbox.Message
		err := rows.Scan(&key, &first.Type, &first.Version)
		if err == nil {
			first.Stream, err = outbox.ParseStream(key)
		}
		if err != nil || met[key] || !r.canOpen(&first) {
			return err
		}
		met[key] = true
		if l := r.lanes[key]; first.Version > l.version+1 {
			l.jumpTo(first.Version - 1)
			opened = append(opened, key)
		}
		return nil
	}, `SELECT lane, type, min(version) FROM postrider.held WHERE owner = $1 AND lane = ANY($2) AND type = ANY($3)
		GROUP BY lane, type ORDER BY 3`, string(r.owner), waiting, r.openingTypes())
	if err != nil {
		return err
	}
	return r.wakeLanes(opened) // they need no more than a turn: the gate will find them stale
}

func (r *routing) openingTypes() []string {
	return slices.Concat(slices.Collect(maps.Values(r.opening))...)
}

// recheckOpenings makes due the streams that another build could not open and this one can.
func (c *Consumer) recheckOpenings(tx *sqldb.Tx) error {
	_, err := tx.Exec(`UPDATE postrider.held SET next_try = {now} WHERE seq IN (SELECT seq FROM postrider.held
		WHERE owner = $1 AND reason = 'no_baseline' AND ($2 OR type = ANY($3)) FOR UPDATE SKIP LOCKED)`,
		string(c.owner), len(c.opening) == 0, c.openingTypes())
	return err
}

// canStartFrom reports whether the consumer loses nothing by starting a stream
// at the baseline m: all that keeps state must handle it.
func (c *Consumer) canStartFrom(m *outbox.Message) bool {
	if c.effects {
		return c.beforeStart(m)
	}
	return c.tablesStartFrom(m) && (!c.transactional || slices.ContainsFunc(c.byType[m.Type], func(h *Handler) bool { return h.inTx != nil }))
}

// tablesStartFrom is canStartFrom for the projections alone.
func (r *routing) tablesStartFrom(m *outbox.Message) bool {
	handlers := r.byType[m.Type]
	for _, t := range r.tables {
		if (t.IsShared() || t.StreamType == m.Stream.Type) && !slices.ContainsFunc(handlers, func(h *Handler) bool { return h.table == t }) {
			return false
		}
	}
	return len(handlers) > 0 && r.canOpen(m)
}
