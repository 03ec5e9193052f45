package consumer

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/telemetry"
)

// A round settles items in one transaction.
type round struct {
	*Consumer
	tx    *sqldb.Tx
	items []*item

	lanes   map[string]*lane
	sorted  []*lane
	inInbox map[string]bool
	now     int64 // by the database's clock
	hasGaps bool
	handled bool // transactional handlers have had the transaction
	rebuild rebuildView

	erasedTenants map[string]tenantErasure

	// What the gate decided.
	applying []*item // their handlers run
	recorded []*item // their ids enter the inbox
	holds    []held.Hold
	released []int64
	discards []held.Discard
	skipped  map[string]bool
	counts   Stats

	woken []string
}

// settle applies or holds items, and returns the lanes whose heads became due.
func (c *Consumer) settle(ctx context.Context, items []*item) (woken []string, err error) {
	err = isolate(ctx, items, func(items []*item) error {
		for _, it := range items {
			it.bind(c.routing) // afresh, since a round that was rolled back may have changed the event
			it.claimedAt = time.Time{}
		}
		r, err := c.inRound(ctx, items, nil, func(r *round) error { return r.apply(ctx) })
		if err != nil {
			return err
		}
		for _, it := range items {
			it.settled = true
		}
		woken = append(woken, r.woken...)
		return nil
	})
	return woken, err
}

// apply gates the items, and runs the handlers of those that pass.
func (r *round) apply(ctx context.Context) error {
	for _, it := range r.items {
		r.gate(it)
	}
	if err := r.projectTraced(ctx); err != nil {
		return err
	}
	return r.runTransactional(ctx)
}

// projectTraced gives each projected message a span as long as the round's projections.
func (r *round) projectTraced(ctx context.Context) (err error) {
	for _, it := range r.applying {
		if len(r.tables) > 0 && telemetry.Carries(it.Message) {
			_, done := telemetry.Process(ctx, r.config.Name, it.Message)
			defer func() { done(cmp.Or(it.failure, err)) }()
		}
	}
	return r.project(r.tx, r.applying, r.layouts.Of)
}

// inRound locks the lanes of items and any others, lets decide fill in the
// round, and writes what it decided.
func (c *Consumer) inRound(ctx context.Context, items []*item, otherLanes []string, decide func(*round) error) (*round, error) {
	r := &round{Consumer: c, items: items, lanes: make(map[string]*lane, len(items)), inInbox: map[string]bool{}, skipped: map[string]bool{}}
	for _, key := range otherLanes {
		r.lanes[key] = &lane{key: key, stream: true}
	}
	for _, it := range items {
		l := r.lanes[it.laneKey]
		if l == nil {
			l = &lane{key: it.laneKey, stream: it.HasStream()}
			r.lanes[l.key] = l
		}
		l.written, l.items = max(l.written, it.Version), l.items+1
		if it.Erased {
			l.erasing = max(l.erasing, it.Version)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(r.lanes)) {
		r.sorted = append(r.sorted, r.lanes[key])
	}
	err := c.db.Update(ctx, func(tx *sqldb.Tx) error {
		r.tx = tx
		return inTurn(
			r.enter, r.lockTenants, r.checkRebuild, r.lockLanes, r.lockLoose, r.lockHeld, r.readState, r.readInbox, r.readErasedTenants,
			func() error { return decide(r) },
			r.writeInbox, r.writeHeld, r.eraseLoose, r.openFromBaselines, r.writeVersions, r.writeGaps, r.wake, r.noteForRebuild)
	})
	if err != nil {
		c.layouts.Forget()
		return nil, r.suspectHandlers(err)
	}
	r.announce()
	return r, nil
}

func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (r *round) writeVersions() error {
	set := sqldb.NewSet("lane text", "version bigint", "erased bigint", "passed bigint")
	for _, l := range r.sorted {
		if l.stream && (l.version != l.written || l.erasing > l.erased || l.passed > l.passedBefore) {
			set.Add(l.key, l.version, max(l.erased, l.erasing), l.passed)
		}
	}
	if set.Len() == 0 {
		return nil
	}
	_, err := r.tx.Exec(sqldb.Hot+`INSERT INTO postrider.applied (consumer, lane, version, erased, passed)
		SELECT $1, lane, version, erased, passed FROM {set} WHERE true
		ON CONFLICT (consumer, lane) DO UPDATE SET version = excluded.version, erased = excluded.erased, passed = excluded.passed`, r.config.Name, set)
	return err
}

// readState comes after the locks, so that it sees what their last holder committed.
func (r *round) readState() error {
	var paused, holding bool
	err := r.tx.Row(sqldb.Hot+`SELECT {now}, paused, EXISTS (SELECT 1 FROM postrider.held WHERE owner = $2),
		EXISTS (SELECT 1 FROM postrider.gaps WHERE consumer = $1) FROM postrider.consumers WHERE name = $1`,
		r.config.Name, string(r.owner)).Scan(&r.now, &paused, &holding, &r.hasGaps)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		r.startedAt.Store(nil) // lost in a restore: register again
		return errors.New("its row in the table of consumers is gone")
	case err == nil && paused && (len(r.items) == 0 || !r.items[0].ran): // an effect that has run is recorded all the same
		return ErrPaused
	case err != nil || !holding:
		return err
	}
	if err := r.eraseHeld(); err != nil {
		return err
	}
	keys, depth := make([]string, len(r.sorted)), 0
	if len(r.items) > 0 && r.items[0].ran {
		depth = effectWindow // earlier versions may have arrived while an effect ran
	}
	for i, l := range r.sorted {
		keys[i], depth = l.key, max(depth, l.items)
	}
	fronts, err := r.owner.Peek(r.tx, keys, depth+1)
	for key, front := range fronts {
		r.lanes[key].front = front
	}
	return err
}

func (r *round) writeHeld() error {
	return inTurn(
		func() error { return held.Release(r.tx, r.released) },
		func() error { return r.owner.Put(r.tx, r.holds) },
		func() error { return r.owner.RecordDiscards(r.tx, r.discards) })
}

// wake makes due the held messages that this round has brought to the front.
func (r *round) wake() error {
	var lanes []string
	for _, l := range r.sorted {
		if l.moved && len(l.front) > 0 && (l.waitsOn == "" || l.waitsOn == held.Behind) {
			lanes = append(lanes, l.key)
		}
	}
	return r.wakeLanes(lanes)
}

func (r *round) wakeLanes(lanes []string) error {
	n, err := r.owner.Wake(r.tx, lanes)
	if n > 0 {
		r.woken = append(r.woken, lanes...)
	}
	return err
}

// announce counts and logs a committed round, and tells Run of new work.
func (r *round) announce() {
	r.count(r.counts)
	r.tellWaiters()
	timed := len(r.woken) > 0
	for _, h := range r.holds {
		timed = timed || h.Delay != held.Never && h.Reason != held.Running
		if h.Reason == held.Gap {
			r.gapsDue.send()
		}
		if h.Err == nil && h.Reason != held.Unhandled && h.Reason != held.NoBaseline {
			continue
		}
		attributes := []any{"reason", h.Reason, "id", h.Message.ID, "type", h.Message.Type, "stream", held.Lane(h.Message), "version", h.Message.Version}
		if h.Err != nil {
			attributes = append(attributes, "class", failureClass(h.Err), "attempts", h.Attempts)
		}
		r.log.Warn("holding a stream", attributes...)
	}
	if timed {
		r.heldDue.send()
	}
}
