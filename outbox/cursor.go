package outbox

import (
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"math"

	"github.com/postrider/postrider/internal/holes"
	"github.com/postrider/postrider/internal/sqldb"
)

// A Cursor is a place in the log: the highest position read, and the holes
// below it that a slow commit may yet fill. The zero value is the beginning.
type Cursor struct {
	position int64
	eventID  string
	holes    [2][]holes.Range
	crossed  int64 // what was pruned up to here is known not to be wanted
}

// Position returns the highest position read.
func (c Cursor) Position() int64 { return c.position }

// EventID returns the id of the event at Position.
func (c Cursor) EventID() string { return c.eventID }

// Holes yields the first and last position of each hole, in ascending order.
func (c Cursor) Holes() iter.Seq2[int64, int64] {
	return func(yield func(low, high int64) bool) {
		for _, part := range c.holes {
			for _, hole := range part {
				if !yield(hole.Low, hole.High) {
					return
				}
			}
		}
	}
}

// Settled returns the position at and below which nothing remains to be read.
func (c Cursor) Settled() int64 {
	for low := range c.Holes() {
		return low - 1
	}
	return c.position
}

const cursorFormat = 1

// MarshalBinary writes a format byte and then varints: the position, the pruned
// position crossed, the length of the event id, the id itself, and each hole's
// distance from the last and its length. A hole usually takes two bytes.
func (c Cursor) MarshalBinary() ([]byte, error) {
	out := binary.AppendUvarint(binary.AppendUvarint([]byte{cursorFormat}, uint64(c.position)), uint64(c.crossed))
	out = append(binary.AppendUvarint(out, uint64(len(c.eventID))), c.eventID...)
	var last int64
	for low, high := range c.Holes() {
		out = binary.AppendUvarint(binary.AppendUvarint(out, uint64(low-last)), uint64(high-low))
		last = high
	}
	return out, nil
}

// UnmarshalBinary reads what MarshalBinary writes.
func (c *Cursor) UnmarshalBinary(data []byte) error {
	if len(data) == 0 || data[0] != cursorFormat {
		return errors.New("outbox: the cursor is in an unknown format")
	}
	data, intact := data[1:], true
	next := func(limit int64) int64 {
		value, size := binary.Uvarint(data)
		if intact = intact && size > 0 && limit >= 0 && value <= uint64(limit); !intact {
			return 0
		}
		data = data[size:]
		return int64(value)
	}
	read := Cursor{position: next(math.MaxInt64 - 1), crossed: next(math.MaxInt64)}
	size := next(int64(len(data)) - 1)
	if intact = intact && size <= int64(len(data)); intact {
		read.eventID, data = string(data[:size]), data[size:]
	}
	for last := int64(0); intact && len(data) > 0; {
		low := last + next(read.position-last-1)
		intact = intact && low > last
		last = low + next(read.position-low-1)
		read.holes[0] = append(read.holes[0], holes.Range{Low: low, High: last})
	}
	if !intact {
		return errors.New("outbox: the cursor is damaged")
	}
	*c = read
	return nil
}

// CursorAt returns a cursor that is past every message now committed at or below
// a position, but not past one that commits later. Use math.MaxInt64 for "from
// now on". On PostgreSQL it scans the index of positions once.
func (s *Store) CursorAt(ctx context.Context, position int64) (Cursor, error) {
	var c Cursor
	err := s.db.WithTimeout(0).View(ctx, func(tx *sqldb.Tx) error {
		// One statement, so that the last message and the holes share a snapshot.
		err := tx.Query(func(rows *sql.Rows) error {
			var previous int64
			err := rows.Scan(&previous, &c.position, &c.eventID)
			if previous+1 < c.position && tx.IsPostgres() {
				c.holes[0] = append(c.holes[0], holes.Range{Low: previous + 1, High: c.position - 1})
			}
			return err
		}, `SELECT previous, position, (SELECT id FROM postrider.messages WHERE position = p.position)
			FROM (SELECT position, coalesce(lag(position) OVER w, 0) AS previous, lead(position) OVER w AS following
				FROM postrider.messages WHERE position <= $1 WINDOW w AS (ORDER BY position)) p
			WHERE previous + 1 < position OR following IS NULL ORDER BY position`, position)
		if err != nil {
			return err
		}
		return tx.Row(`SELECT least(position, $1) FROM postrider.pruned`, position).Scan(&c.crossed)
	})
	if err != nil {
		return Cursor{}, fmt.Errorf("outbox: find position %d: %w", position, err)
	}
	return c, nil
}
