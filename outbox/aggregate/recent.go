package aggregate

import (
	"cmp"
	"context"
	"database/sql"
	"slices"

	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// recent is a stream at one moment, and all that most loads need of it.
type recent struct {
	head int64
	// snapshots are those that hold no event beyond their version, the latest first.
	snapshots []stored
	// events are some of those after the latest snapshot, in order. Fetch has the rest.
	events []outbox.Message
}

const ofStream = `tenant = $1 AND stream_type = $2 AND stream_id = $3`

// recentQuery is one statement, because round trips and planning are most of a load.
// Its limits bound it to 16 MiB of events. $4 says whether to use snapshots.
const recentQuery = sqldb.Hot + `
	SELECT 'head', version, 0, 0, '', '', NULL FROM postrider.streams WHERE ` + ofStream + `
	UNION ALL SELECT 'snapshot', version, position, 0, type, metadata, payload FROM postrider.snapshots WHERE $4 AND ` + ofStream + `
	UNION ALL SELECT 'event', version, 0, flags, type, content_type, payload FROM (
		SELECT * FROM postrider.messages WHERE ` + ofStream + `
			AND version > (SELECT coalesce(max(version), 0) FROM postrider.snapshots WHERE $4 AND ` + ofStream + `) AND version > 0
		ORDER BY version LIMIT 256) m WHERE octet_length(payload) <= 65536`

func (r *Repository[S]) readRecent(ctx context.Context, stream outbox.Stream) (rec recent, err error) {
	err = r.db.View(ctx, func(tx *sqldb.Tx) error {
		if tx.IsPostgres() {
			// The plan is kept, so it must not depend on the tables' being small.
			if _, err := tx.Exec(`SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
				SET LOCAL plan_cache_mode = force_generic_plan`); err != nil {
				return err
			}
		}
		var intact []stored
		if err := tx.Query(func(rows *sql.Rows) error {
			var kind, detail string
			var flags int64
			m := outbox.Message{Stream: stream}
			err := rows.Scan(&kind, &m.Version, &m.Position, &flags, &m.Type, &detail, &m.Payload)
			switch kind {
			case "head":
				rec.head = m.Version
			case "snapshot":
				if metadata, unreadable := snapshot.Parse([]byte(detail)); unreadable == nil && metadata.Intact(m.Payload) {
					intact = append(intact, stored{metadata, m.Position, m.Type, m.Payload})
				}
			case "event":
				m.ContentType = cmp.Or(detail, outbox.ContentTypeJSON)
				m.Baseline, m.Erased = flags&sqldb.FlagBaseline != 0, flags&sqldb.FlagErased != 0
				rec.events = append(rec.events, m)
			}
			return err
		}, recentQuery, stream.Tenant, stream.Type, stream.ID, !r.config.NoSnapshots); err != nil {
			return err
		}
		for _, s := range intact {
			if ok, err := coversItsVersion(tx, stream, rec.head, s); err != nil {
				return err
			} else if ok {
				rec.snapshots = append(rec.snapshots, s)
			}
		}
		return nil
	})
	slices.SortFunc(rec.events, func(a, b outbox.Message) int { return cmp.Compare(a.Version, b.Version) })
	slices.SortFunc(rec.snapshots, func(a, b stored) int {
		return cmp.Or(cmp.Compare(b.Version, a.Version), cmp.Compare(b.position, a.position))
	})
	return rec, err
}

// coversItsVersion reports whether a snapshot holds no event beyond its version.
// An unmarked one may have counted only the events that its writer could map, and
// to read on from it would then apply some twice. It cannot hold an event that
// was stored after it.
func coversItsVersion(tx *sqldb.Tx, stream outbox.Stream, head int64, s stored) (bool, error) {
	if s.IsRevision || s.Version == head {
		return true, nil
	}
	next, err := tx.Column[int64](`SELECT position FROM postrider.messages WHERE `+ofStream+` AND version > 0 AND version = $4`,
		stream.Tenant, stream.Type, stream.ID, s.Version+1)
	return len(next) > 0 && next[0] > s.position, err
}
