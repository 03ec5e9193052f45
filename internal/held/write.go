package held

import (
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

// Put holds distinct messages. One that is held already keeps its bytes and
// takes the new state, unless that is only Behind, or is about bytes that have
// been erased since they were read: its error could quote them.
func (o Owner) Put(tx *sqldb.Tx, holds []Hold) error {
	if len(holds) == 0 {
		return nil
	}
	set := sqldb.NewSet("lane text", "version bigint", "id text", "type text", "reason text", "error text", "cause text",
		"attempts integer", "delay bigint", "claim bigint", "discard text", "envelope text", "payload bytea")
	for _, h := range holds {
		m := *h.Message
		m.Payload = nil
		envelope, err := json.Marshal(m)
		if err != nil {
			return err
		}
		var delay any
		if h.Delay != Never {
			delay = h.Delay.Microseconds()
		}
		text := ErrorText(h.Err)
		set.Add(Lane(&m), m.Version, m.ID, m.Type, string(h.Reason), text, o.Cause(m.Type, text), h.Attempts, delay, h.Claim,
			h.Discard, string(envelope), h.Message.Payload)
	}
	_, err := tx.Exec(sqldb.Hot+`
		INSERT INTO postrider.held AS t (owner, lane, version, id, type, reason, error, cause, attempts, held_at, next_try, discard, envelope, payload)
		SELECT $1, lane, version, id, type, reason, error, cause, attempts, {now}, coalesce(nullif(claim, 0), {now} + delay),
			discard, envelope, payload FROM {set} WHERE true
		ON CONFLICT (owner, lane, version, id) DO UPDATE SET reason = excluded.reason, attempts = excluded.attempts,
			error = coalesce(nullif(excluded.error, ''), t.error), cause = CASE excluded.error WHEN '' THEN t.cause ELSE excluded.cause END,
			next_try = CASE WHEN t.discard = excluded.discard THEN excluded.next_try ELSE {now} END
		WHERE excluded.reason <> 'behind' AND (NOT `+isErased+` OR excluded.envelope LIKE `+erasedMark+`)`, string(o), set)
	return err
}

// Lock keeps erasures and operators off entries until the transaction ends.
func Lock(tx *sqldb.Tx, seqs []int64) error {
	if len(seqs) == 0 || !tx.IsPostgres() {
		return nil
	}
	_, err := tx.Exec(`SELECT FROM postrider.held WHERE seq = ANY($1) ORDER BY seq FOR UPDATE`, seqs)
	return err
}

// Release deletes entries that have been dealt with.
func Release(tx *sqldb.Tx, seqs []int64) error {
	if len(seqs) == 0 {
		return nil
	}
	_, err := tx.Exec(`DELETE FROM postrider.held WHERE seq = ANY($1)`, seqs)
	return err
}

// Wake makes the head of each lane due, unless it waits for a timer or an
// operator. Call it for lanes that have moved on. It counts the heads woken.
func (o Owner) Wake(tx *sqldb.Tx, lanes []string) (int, error) {
	if len(lanes) == 0 {
		return 0, nil
	}
	heads, err := tx.Column[int64](`SELECT t.seq FROM `+fronts(tx)+` WHERE `+isReady, string(o), 1, laneSet(lanes))
	if err == nil && len(heads) > 0 {
		// It writes to a head that is due already, so that a concurrent Due, which
		// still takes it for overtaken, waits for this transaction and looks again.
		_, err = tx.Exec(`UPDATE postrider.held AS t SET next_try = coalesce(next_try, {now}) WHERE seq = ANY($1) AND `+isReady, heads)
	}
	return len(heads), err
}

// A Discard records versions that an owner passed over on an operator's word.
type Discard struct {
	Lane                 string
	Version, LastVersion int64
	ID, Type, Reason     string
}

// Discarded returns the record for an entry that is marked to be discarded.
func (e *Entry) Discarded() Discard {
	return Discard{e.Lane, e.Message.Version, e.Message.Version, e.Message.ID, e.Message.Type, e.Discard}
}

// RecordDiscards keeps the records for good.
func (o Owner) RecordDiscards(tx *sqldb.Tx, discards []Discard) error {
	if len(discards) == 0 {
		return nil
	}
	set := sqldb.NewSet("lane text", "version bigint", "last_version bigint", "id text", "type text", "reason text")
	for _, d := range discards {
		set.Add(d.Lane, d.Version, d.LastVersion, d.ID, d.Type, d.Reason)
	}
	_, err := tx.Exec(`INSERT INTO postrider.discards (owner, lane, version, last_version, id, type, reason, discarded_at)
		SELECT $1, lane, version, last_version, id, type, reason, {now} FROM {set} WHERE true ON CONFLICT DO NOTHING`, string(o), set)
	return err
}

// RequestRetry asks the owners to try failed messages again with fresh attempts,
// the first after delay and one more every interval, in the order of their seqs.
// It passes over messages that have not failed, and counts the rest.
func RequestRetry(tx *sqldb.Tx, seqs []int64, delay, interval time.Duration) (int64, error) {
	return tx.Exec(`
		UPDATE postrider.held AS h SET reason = 'retry', attempts = 0, next_try = {now} + $2 + turns.turn * $3
		FROM (SELECT seq, row_number() OVER (ORDER BY seq) - 1 AS turn FROM postrider.held
			WHERE seq = ANY($1) AND reason IN ('dead', 'rejected', 'retry') AND discard = '') turns
		WHERE h.seq = turns.seq`, seqs, delay.Microseconds(), interval.Microseconds())
}

// RequestDiscard asks the owners to drop messages, each when its turn comes, and
// counts those marked. It passes over a message whose effect is running.
func RequestDiscard(tx *sqldb.Tx, seqs []int64, reason string) (int64, error) {
	if strings.TrimSpace(reason) == "" {
		return 0, errors.New("a discard needs a reason")
	}
	return tx.Exec(`UPDATE postrider.held SET discard = $2, next_try = {now} WHERE seq = ANY($1) AND reason <> 'running'`,
		seqs, Text(reason))
}
