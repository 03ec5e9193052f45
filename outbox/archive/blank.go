package archive

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// blankMessages takes an empty payload as $1.
const blankMessages = `UPDATE postrider.messages SET payload = $1, headers = '', flags = flags | 2 WHERE flags & 2 = 0 AND `

// among is a condition on position that PostgreSQL cannot turn into a scan of the table.
func among(tx *sqldb.Tx, query string) string {
	return tx.Pick(`position = ANY(ARRAY(`+query+`))`, `position IN (`+query+`)`)
}

// blank removes each stream's content up to a version from every table that has any.
func blank(tx *sqldb.Tx, last map[outbox.Stream]int64) (messages int64, err error) {
	upTo := func(table string) string {
		return among(tx, `SELECT t.position FROM `+tx.Probe(table, sameStream+` AND t.version > 0 AND t.version <= s.high`))
	}
	if messages, err = tx.Exec(blankMessages+upTo("postrider.messages"), []byte{}, versionSet(last)); err != nil {
		return 0, err
	}
	if _, err := tx.Exec(`DELETE FROM postrider.snapshots WHERE `+upTo("postrider.snapshots"), versionSet(last)); err != nil {
		return 0, err
	}
	var tombstones []*outbox.Message
	for stream, version := range last {
		tombstones = append(tombstones, &outbox.Message{Stream: stream, Version: version, Topic: stream.Type, OccurredAt: time.Now()})
	}
	return messages, blankHeld(tx, tombstones)
}

// blankQuotes clears the texts that may quote any message. A route that is still
// stuck says why again.
func blankQuotes(tx *sqldb.Tx) error {
	const note = "its text was removed by an erasure"
	if _, err := tx.Exec(`UPDATE postrider.routes SET error = $1 WHERE error NOT IN ('', $1)`, note); err != nil {
		return err
	}
	_, err := tx.Exec(`UPDATE postrider.rebuilds SET quoted_comparison = '', error = CASE error WHEN '' THEN '' ELSE $1 END
		WHERE quoted_comparison <> '' OR error NOT IN ('', $1)`, note)
	return err
}

// blankHeld makes tombstones of what anyone holds at or before these.
func blankHeld(tx *sqldb.Tx, tombstones []*outbox.Message) error {
	var lanes []string
	for _, m := range tombstones {
		lanes = append(lanes, held.Lane(m))
	}
	return blankByOwner(tx, func(owner held.Owner) ([]string, error) { return lanes, owner.Erase(tx, tombstones) })
}

// blankByOwner calls erase for each owner of held messages, and wakes the lanes that it returns.
func blankByOwner(tx *sqldb.Tx, erase func(held.Owner) ([]string, error)) error {
	owners, err := held.Owners(tx)
	if err != nil {
		return err
	}
	for _, owner := range owners {
		lanes, err := erase(owner)
		if err != nil {
			return err
		}
		if _, err := owner.Wake(tx, lanes); err != nil {
			return err
		}
	}
	return blankQuotes(tx)
}

// blankStrays blanks the copies of erased messages that no index finds: held ones
// whose envelope is unreadable, and those in SQL topics.
func blankStrays(ctx context.Context, tx *sqldb.Tx) error {
	if err := blankUnreadable(tx); err != nil {
		return err
	}
	tables, err := topicTables(tx)
	if err != nil {
		return err
	}
	for _, table := range tables {
		if table.mayBlank {
			if err := table.blank(ctx, tx); err != nil {
				return fmt.Errorf("the SQL topic in table %s: %w", table.name, err)
			}
		}
	}
	return nil
}

const isUnreadable = `version = 0 AND envelope LIKE '%"defect":%'`

func blankUnreadable(tx *sqldb.Tx) error {
	var suspects []suspect
	if err := tx.Query(func(rows *sql.Rows) error {
		var s suspect
		var heldAt sql.NullInt64
		var envelope []byte
		if err := errors.Join(rows.Scan(&s.place, &heldAt, &envelope), json.Unmarshal(envelope, &s.Message)); err != nil || s.Defect == "" {
			return err
		}
		if digest := strings.LastIndex(s.ID, "~"); digest >= 0 { // which a consumer adds
			s.ID = s.ID[:digest]
		}
		s.OccurredAt = sqldb.Time(heldAt)
		suspects = append(suspects, s)
		return nil
	}, `SELECT id, held_at, envelope FROM postrider.held WHERE `+isUnreadable); err != nil {
		return err
	}
	erased, err := erasedAmong(tx, suspects)
	if len(erased) == 0 {
		return err
	}
	var tombstones []*outbox.Message
	for _, s := range erased {
		s.ID = s.place
		tombstones = append(tombstones, &s.Message)
	}
	return blankHeld(tx, tombstones)
}

// A suspect may be a copy of an erased message.
type suspect struct {
	place string
	outbox.Message
}

// erasedAmong goes by the log's message of the same id. Only where that may have
// been pruned, or the suspect's envelope is unreadable, does it go by stream or
// tenant, since another store's messages may have the same ones.
func erasedAmong(tx *sqldb.Tx, suspects []suspect) (erased []suspect, err error) {
	set := newStreamSet("n bigint", "id text", "version bigint", "position bigint", "occurred_at bigint")
	for n, s := range suspects {
		id, stream := s.ID, s.Stream
		if s.Defect != "" {
			var claimed string
			claimed, stream = wire.Claims(s.Headers)
			id, stream.Tenant = cmp.Or(claimed, id), cmp.Or(stream.Tenant, s.Stream.Tenant)
		}
		// A stream's unreadable tombstone, once blanked, would pass for its tenant's.
		if !s.Erased && s.Type != outbox.TombstoneType {
			set.Add(held.Text(stream.Tenant), held.Text(stream.Type), held.Text(stream.ID), n, held.Text(id), s.Version, s.Position, s.OccurredAt.UnixMicro())
		}
	}
	found, err := tx.Column[int](`SELECT s.n FROM {set} WHERE coalesce(
		(SELECT m.flags & 2 <> 0 FROM postrider.messages m WHERE m.id = s.id),
		(SELECT t.erased >= greatest(s.version, 1) AND s.version < `+oldestHeld+` FROM postrider.streams t WHERE `+sameStream+`),
		(SELECT s.version = 0 AND s.occurred_at <= erased_at AND s.position <= (SELECT position FROM postrider.pruned)
			FROM postrider.erased_tenants WHERE tenant = s.tenant))`, set)
	for _, n := range found {
		erased = append(erased, suspects[n])
	}
	return erased, err
}
