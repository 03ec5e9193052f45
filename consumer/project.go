package consumer

import (
	"errors"
	"sync"

	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/internal/sqldb"
)

// A step folds one message into one row. With no call, it erases the row.
type step struct {
	item *item
	call *call
	row  *rows.Row
}

// A worksheet is the rows of one table that a batch touches, and the steps for them.
type worksheet struct {
	layout *rows.Layout
	byKey  map[string]*rows.Row
	rows   []*rows.Row
	steps  []step
}

// A folding applies one batch to the projections' tables, or to their shadows.
type folding struct {
	*routing
	tx     *sqldb.Tx
	sheets map[*rows.Table]*worksheet
}

// project loads, folds and saves each table's rows, once for all the items.
// layoutOf says where a table's rows are.
func (r *routing) project(tx *sqldb.Tx, items []*item, layoutOf func(*sqldb.Tx, *rows.Table) (*rows.Layout, error)) error {
	if len(items) == 0 {
		return nil
	}
	f := folding{r, tx, map[*rows.Table]*worksheet{}}
	for _, t := range r.tables {
		layout, err := layoutOf(tx, t)
		if err != nil {
			return err
		}
		f.sheets[t] = &worksheet{layout: layout, byKey: map[string]*rows.Row{}}
		f.plan(t, items)
	}
	// The streams' own rows come first, since erasing one may add steps for shared rows.
	for _, t := range r.tables {
		if !t.IsShared() {
			if err := f.fold(t); err != nil {
				return err
			}
		}
	}
	lock := sync.OnceValue(f.lockShared) // as late as can be, since other rounds wait for it
	for _, t := range r.tables {
		if t.IsShared() {
			if err := inTurn(lock, func() error { return f.fold(t) }); err != nil {
				return err
			}
		}
		if err := f.sheets[t].layout.Write(tx, f.sheets[t].rows); err != nil {
			return err
		}
	}
	return nil
}

func (f folding) plan(t *rows.Table, items []*item) {
	w := f.sheets[t]
	for _, it := range items {
		for i := range it.calls {
			if c := &it.calls[i]; c.table == t {
				w.add(it, c, c.key)
			}
		}
		if it.Erased {
			if key, err := t.StreamKey(&it.Stream); err == nil {
				w.add(it, nil, key)
			}
		}
	}
}

func (w *worksheet) add(it *item, c *call, key rows.Key) {
	row := w.byKey[key.Text]
	if row == nil {
		row = w.layout.NewRow(key)
		w.byKey[key.Text], w.rows = row, append(w.rows, row)
	}
	w.steps = append(w.steps, step{it, c, row})
}

// fold loads a table's rows and runs their steps. It goes on past a failure with
// the other rows, so that one pass blames every bad message that it can.
func (f folding) fold(t *rows.Table) error {
	w := f.sheets[t]
	if err := w.layout.Read(f.tx, w.rows); err != nil {
		return err
	}
	spoiled := map[*rows.Row]bool{}
	for _, s := range w.steps {
		if spoiled[s.row] {
			continue
		}
		switch err := recovered(func() error { return f.run(t, s) }); {
		case err == nil:
			s.row.Keep()
		case errors.Is(err, ErrDeleteRow):
			s.row.Delete()
		default:
			spoiled[s.row], s.item.failure = true, err
		}
	}
	if len(spoiled) > 0 {
		return errBlamed
	}
	return nil
}

func (f folding) run(t *rows.Table, s step) error {
	if s.call != nil {
		return s.call.fold(s.row.Pointer(), s.item.Message, s.call.event)
	}
	for _, h := range f.retractions {
		if h.retracts == t && s.row.Exists {
			c := &call{Handler: h, event: s.row.Pointer()}
			if err := c.findRow(s.item.Message); err != nil {
				return err
			}
			f.sheets[h.table].add(s.item, c, c.key)
		}
	}
	return ErrDeleteRow
}

// lockShared locks shared rows by key, so missing ones too, all at once and in order.
// A stream's own rows are covered by the lock on its version.
func (f folding) lockShared() error {
	var locks []int64
	for t, w := range f.sheets {
		if t.IsShared() {
			base := f.tx.LockKey("rows/" + w.layout.Name)
			for key := range w.byKey {
				locks = append(locks, keyLock(base, key))
			}
		}
	}
	return lockAll(f.tx, locks)
}
