package consumer

import (
	"database/sql"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A stream is erased from its beginning, so a tombstone stands for every version
// up to its own. It therefore waits for no gap and behind no dead letter, and
// those versions are stale from the moment that it arrives.

func isErased(it *item) bool { return it.Erased }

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

func isTenantsTombstone(it *item) bool {
	return it.Erased && !it.HasStream() && it.Type == outbox.TombstoneType
}

// A tenantErasure is the position and the time, in microseconds, of a tenant's last tombstone.
type tenantErasure struct{ position, occurredAt int64 }

// tenantHasErased reports whether the item has no stream and came before its tenant's
// tombstone. It takes both measures: a writer may set the time, and an import changes positions.
func (r *round) tenantHasErased(it *item) bool {
	last, ok := r.erasedTenants[it.Stream.Tenant]
	return ok && !it.HasStream() && !it.Erased && !it.OccurredAt.IsZero() &&
		it.Position <= last.position && it.OccurredAt.UnixMicro() <= last.occurredAt
}

// readErasedTenants finds the tombstones of the tenants whose messages have no stream,
// the round's own included. The inbox keeps them for good, under a name that no consumer can have.
func (r *round) readErasedTenants() error {
	tenants, met := sqldb.NewSet("id text"), map[string]bool{"": true}
	const name = `$1 || '/erased'`
	for _, it := range r.items {
		if isTenantsTombstone(it) {
			_, err := r.tx.Exec(`INSERT INTO postrider.inbox AS t (consumer, id, version, applied_at) VALUES (`+name+`, $2, $3, $4)
				ON CONFLICT (id, consumer) DO UPDATE SET version = greatest(t.version, $3), applied_at = greatest(t.applied_at, $4)`,
				r.config.Name, it.Stream.Tenant, it.Position, it.OccurredAt.UnixMicro())
			if err != nil {
				return err
			}
		} else if !it.HasStream() && !met[it.Stream.Tenant] {
			met[it.Stream.Tenant] = true
			tenants.Add(it.Stream.Tenant)
		}
	}
	if tenants.Len() == 0 {
		return nil
	}
	r.erasedTenants = map[string]tenantErasure{}
	return r.tx.Query(func(rows *sql.Rows) error {
		var tenant string
		var last tenantErasure
		err := rows.Scan(&tenant, &last.position, &last.occurredAt)
		r.erasedTenants[tenant] = last
		return err
	}, sqldb.Hot+`SELECT t.id, t.version, t.applied_at FROM `+r.tx.Probe("postrider.inbox", "t.id = s.id AND t.consumer = "+name), r.config.Name, tenants)
}

// eraseLoose blanks the held messages with no stream that a tenant's tombstone stands for.
func (r *round) eraseLoose() error {
	for _, it := range r.recorded {
		if !isTenantsTombstone(it) {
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
