package held

import (
	"context"
	"database/sql"
	"encoding/json"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Erase turns what is held at or before each tombstone, in its lane, into
// tombstones too, which no longer wait for a retry or an operator. A claim stands,
// so that no later effect of the stream starts beside or before the claimed one.
func (o Owner) Erase(tx *sqldb.Tx, tombstones []*outbox.Message) error {
	last := map[string]*outbox.Message{}
	var lanes []string
	for _, m := range tombstones {
		if lane := Lane(m); last[lane] == nil || last[lane].Version < m.Version {
			last[lane], lanes = m, append(lanes, lane)
		}
	}
	if len(lanes) == 0 {
		return nil
	}
	heads, err := o.Peek(tx, lanes, 1)
	if err != nil {
		return err
	}
	for lane := range heads {
		m := last[lane]
		envelope, _ := json.Marshal(outbox.Message{Stream: m.Stream, Topic: m.Topic, OccurredAt: m.OccurredAt, Erased: true})
		_, err := tx.Exec(`UPDATE postrider.held SET envelope = $4, payload = $5, error = '', cause = $6,
				reason = CASE reason WHEN 'running' THEN reason ELSE 'behind' END, next_try = CASE reason WHEN 'running' THEN next_try END
			WHERE owner = $1 AND lane = $2 AND version <= $3`, string(o), lane, m.Version, string(envelope), []byte{}, o.Cause("", ""))
		if err != nil {
			return err
		}
	}
	return nil
}

// EraseLoose is Erase for a tenant's tombstone, which stands for the tenant's
// messages with no stream that are no later in both position and time. It returns their lanes.
func (o Owner) EraseLoose(tx *sqldb.Tx, tombstone *outbox.Message) (lanes []string, err error) {
	var tombstones []*outbox.Message
	err = tx.Query(func(rows *sql.Rows) error {
		var envelope []byte
		var m outbox.Message
		if err := rows.Scan(&envelope); err != nil {
			return err
		}
		if err := json.Unmarshal(envelope, &m); err != nil {
			return err
		}
		if !m.Erased && m.Stream.Tenant == tombstone.Stream.Tenant && m.Position <= tombstone.Position && !m.OccurredAt.After(tombstone.OccurredAt) {
			tombstones, lanes = append(tombstones, &m), append(lanes, Lane(&m))
		}
		return nil
	}, `SELECT envelope FROM postrider.held WHERE owner = $1 AND lane >= '#' AND lane < '$' AND version = 0`, string(o))
	if err != nil {
		return nil, err
	}
	return lanes, o.Erase(tx, tombstones)
}

// AwaitErasedClaims returns once each effect that the owners have claimed, of a
// message that is now erased, has started or never will.
func AwaitErasedClaims(ctx context.Context, db sqldb.DB, owners ...Owner) error {
	for _, o := range owners {
		var claimed bool
		err := db.View(ctx, func(tx *sqldb.Tx) error {
			return tx.Row(`SELECT EXISTS (SELECT 1 FROM postrider.held t WHERE owner = $1 AND `+isClaimed+` AND `+isErased+`)`, string(o)).Scan(&claimed)
		})
		if err != nil {
			return err
		}
		if claimed {
			retry.Sleep(ctx, StartWithin)
			return ctx.Err()
		}
	}
	return nil
}
