package held

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/postrider/postrider/internal/sqldb"
)

const (
	entryColumns = `t.seq, t.lane, t.version, t.id, t.type, t.reason, t.attempts, t.discard, ` + isReady + `, ` + isErased + `,
		CASE WHEN ` + isClaimed + ` THEN t.next_try ELSE 0 END`
	isErased  = `(octet_length(t.payload) = 0 AND t.envelope LIKE ` + erasedMark + `)`
	isReady   = `(t.discard <> '' OR coalesce(t.next_try <= {now}, t.reason NOT IN ('dead', 'rejected')))`
	isClaimed = `t.reason = 'running' AND t.next_try > {now}`

	erasedMark = `'%"erased":true%'`
)

func (e *Entry) dest() []any {
	return []any{&e.Seq, &e.Lane, &e.Message.Version, &e.Message.ID, &e.Message.Type, &e.Reason, &e.Attempts, &e.Discard, &e.Ready, &e.Message.Erased, &e.Claim}
}

// fronts joins each lane of the statement's set to its first $2 messages of owner $1.
func fronts(tx *sqldb.Tx) string {
	return tx.ProbeFirst("postrider.held", "t.owner = $1 AND t.lane = s.wanted", "t.version, t.id", "$2")
}

func laneSet(lanes []string) *sqldb.Set {
	set := sqldb.NewSet("wanted text")
	for _, lane := range lanes {
		set.Add(lane)
	}
	return set
}

// Any reports whether the owner holds anything.
func (o Owner) Any(tx *sqldb.Tx) (holds bool, err error) {
	err = tx.Row(`SELECT EXISTS (SELECT 1 FROM postrider.held WHERE owner = $1)`, string(o)).Scan(&holds)
	return holds, err
}

// Owners returns those that hold anything.
func Owners(tx *sqldb.Tx) ([]Owner, error) {
	// The recursion steps through the index from one owner to the next.
	return tx.Column[Owner](`WITH RECURSIVE owners(name) AS (
			SELECT min(owner) FROM postrider.held
			UNION ALL SELECT (SELECT min(owner) FROM postrider.held WHERE owner > name) FROM owners WHERE name IS NOT NULL
		) SELECT name FROM owners WHERE name IS NOT NULL`)
}

// Peek returns up to depth entries from the front of each distinct lane, without their bytes.
func (o Owner) Peek(tx *sqldb.Tx, lanes []string, depth int) (map[string][]Entry, error) {
	found := map[string][]Entry{}
	err := tx.Query(func(rows *sql.Rows) error {
		var e Entry
		err := rows.Scan(e.dest()...)
		found[e.Lane] = append(found[e.Lane], e)
		return err
	}, `SELECT `+entryColumns+` FROM `+fronts(tx)+` ORDER BY t.version, t.id`, string(o), depth, laneSet(lanes))
	return found, err
}

// Load returns the fronts of distinct lanes with their bytes, each in order, up
// to about maxRows and maxBytes in all.
func (o Owner) Load(tx *sqldb.Tx, lanes []string, maxRows, maxBytes int) ([]Entry, error) {
	if len(lanes) == 0 {
		return nil, nil
	}
	var entries []Entry
	err := tx.Query(func(rows *sql.Rows) error {
		var e Entry
		var envelope, payload []byte
		if err := rows.Scan(append(e.dest(), &envelope, &payload)...); err != nil {
			return err
		}
		columns := e.Message
		if err := json.Unmarshal(envelope, &e.Message); err != nil {
			return fmt.Errorf("held message %d: %w", e.Seq, err)
		}
		e.Message.ID, e.Message.Version, e.Message.Type = columns.ID, columns.Version, columns.Type // Erase shares one envelope
		e.Message.Payload = append([]byte{}, payload...)
		entries = append(entries, e)
		return nil
	}, `SELECT `+entryColumns+`, t.envelope, t.payload FROM (
			SELECT t.*, coalesce(sum(octet_length(t.payload) + octet_length(t.envelope))
				OVER (ORDER BY t.lane, t.version, t.id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS bytes_before
			FROM `+fronts(tx)+`
		) t WHERE bytes_before < $3 ORDER BY t.lane, t.version, t.id`,
		string(o), max(maxRows/len(lanes), 1), maxBytes, laneSet(lanes))
	return entries, err
}

// Due returns up to limit lanes whose head is due, or is unhandled and of one of
// the known types. It returns none only if none is due.
func (o Owner) Due(tx *sqldb.Tx, knownTypes []string, limit int) ([]string, error) {
	for {
		var lanes, overtakenLanes []string
		var overtaken []int64
		err := tx.Query(func(rows *sql.Rows) error {
			var seq, headSeq int64
			var lane string
			err := rows.Scan(&seq, &lane, &headSeq)
			if seq == headSeq {
				lanes = append(lanes, lane)
			} else {
				overtaken, overtakenLanes = append(overtaken, seq), append(overtakenLanes, lane)
			}
			return err
		}, `SELECT seq, lane, (SELECT seq FROM postrider.held WHERE owner = $1 AND lane = due.lane ORDER BY version, id LIMIT 1)
			FROM (
				SELECT * FROM (SELECT seq, lane FROM postrider.held WHERE owner = $1 AND next_try <= {now} ORDER BY next_try LIMIT $3) timed
				UNION
				SELECT * FROM (SELECT seq, lane FROM postrider.held WHERE owner = $1 AND reason = 'unhandled' AND type = ANY($2) LIMIT $3) known
			) due LIMIT $3`, string(o), knownTypes, limit)
		if err == nil && len(overtaken) > 0 {
			// Wake gives each of them its turn once it is a head.
			_, err = tx.Exec(`UPDATE postrider.held SET next_try = NULL,
				reason = CASE reason WHEN 'unhandled' THEN 'behind' ELSE reason END WHERE seq = ANY($1)`, overtaken)
		}
		if err == nil {
			_, err = o.Wake(tx, overtakenLanes)
		}
		if err != nil || len(lanes) > 0 || len(overtaken) == 0 {
			slices.Sort(lanes)
			return lanes, err
		}
	}
}
