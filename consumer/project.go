package consumer

import (
	"errors"

	"github.com/postrider/postrider/internal/sqldb"
)

// A step folds one message into one row. With no call, it erases the row.
type step struct {
	item *item
	call *call
	slot *slot
}

// A worksheet is the rows of one table that a round touches, and the steps for them.
type worksheet struct {
	*table
	byKey map[string]*slot
	slots []*slot
	steps []step
}

func (w *worksheet) add(it *item, c *call, key rowKey) {
	s := w.byKey[key.text]
	if s == nil {
		s = w.newSlot(key)
		w.byKey[key.text], w.slots = s, append(w.slots, s)
	}
	w.steps = append(w.steps, step{it, c, s})
}

// plan returns the worksheet of each table that items touch.
func plan(tables []*table, items []*item) []*worksheet {
	var sheets []*worksheet
	for _, t := range tables {
		w := &worksheet{table: t, byKey: map[string]*slot{}}
		for _, it := range items {
			for i := range it.calls {
				if c := &it.calls[i]; c.table == t {
					w.add(it, c, c.key)
				}
			}
			if it.Erased && t.streamType != "" {
				if key, err := t.streamKey(it.Message); err == nil {
					w.add(it, nil, key)
				}
			}
		}
		if len(w.steps) > 0 {
			sheets = append(sheets, w)
		}
	}
	return sheets
}

// fold runs the steps. It goes on past a failure with the other rows, so that
// one pass blames every bad message that it can.
func (w *worksheet) fold() error {
	var spoiled map[*slot]bool
	for _, s := range w.steps {
		if spoiled[s.slot] {
			continue
		}
		err := ErrDeleteRow
		if s.call != nil {
			err = recovered(func() error { return s.call.fold(s.slot.row.Addr().Interface(), s.item.Message, s.call.event) })
		}
		if s.slot.deleted = errors.Is(err, ErrDeleteRow); s.slot.deleted {
			s.slot.row.SetZero()
		} else if err != nil {
			if spoiled == nil {
				spoiled = map[*slot]bool{}
			}
			spoiled[s.slot], s.item.failure = true, err
		}
		w.tidy(s.slot)
	}
	if spoiled != nil {
		return errBlamed
	}
	return nil
}

// apply loads the rows from a table, folds into them and saves them.
func (w *worksheet) apply(tx *sqldb.Tx, l *layout) error {
	return inTurn(func() error { return l.read(tx, w.slots) }, w.fold, func() error { return l.write(tx, w.slots) })
}

// project loads, folds and saves each table's rows, once for the whole round.
func (r *round) project() error {
	sheets := plan(r.tables, r.applying)
	locked := false
	for i, w := range sheets {
		layout, err := r.layoutOf(r.tx, w.table)
		if err == nil && w.streamType == "" && !locked {
			locked, err = true, r.lockShared(sheets[i:])
		}
		if err != nil {
			return err
		}
		if err := w.apply(r.tx, layout); err != nil {
			return err
		}
	}
	return nil
}

// lockShared locks shared rows by key, so missing ones too, all at once and in order.
// A stream's own rows are covered by the lock on its version.
func (r *round) lockShared(sheets []*worksheet) error {
	var locks []int64
	for _, w := range sheets {
		if w.streamType != "" {
			continue
		}
		base := r.tx.LockKey("rows/" + w.name)
		for key := range w.byKey {
			locks = append(locks, keyLock(base, key))
		}
	}
	return lockAll(r.tx, locks)
}
