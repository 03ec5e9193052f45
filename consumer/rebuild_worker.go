package consumer

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// rebuildLease is how long a rebuild stays with a process that has gone silent.
const rebuildLease = 4 * time.Second

var errRebuildLost = errors.New("the rebuild was cancelled, or another process has taken it")

// A rebuilder is one process's spell of work on a rebuild. All that it has done
// is in the database, so another can go on from there.
type rebuilder struct {
	*Consumer
	job     Rebuild
	worker  string
	archive outbox.Archive
	// slow is for statements whose time grows with the tables.
	slow sqldb.DB

	// shadows has the copy of each table that history is folded into.
	shadows       map[*rows.Table]*rows.Table
	shadowLayouts rows.Layouts
	folded        int64
	startedAt     time.Time
	// changed has the streams whose rows may differ from the live ones: those that
	// did at the last comparison, and those that have moved since. Nil means any may.
	changed map[outbox.Stream]bool
}

// workOnRebuild takes the consumer's rebuild, if it is for this build and free,
// and works until it ends or waits for an operator.
func (c *Consumer) workOnRebuild(ctx context.Context, archive outbox.Archive) error {
	b := &rebuilder{Consumer: c, archive: archive, worker: rand.Text(), slow: c.db.WithTimeout(0), startedAt: time.Now(),
		shadows: map[*rows.Table]*rows.Table{}}
	for n, t := range c.tables {
		b.shadows[t] = t.Copy(b.shadowName(n))
	}
	var taken int64
	err := c.db.Update(ctx, func(tx *sqldb.Tx) (err error) {
		taken, err = tx.Exec(`UPDATE postrider.rebuilds SET worker = $2, lease_until = {now} + $3
			WHERE consumer = $1 AND `+underWay+` AND lease_until <= {now} AND revision = $4 AND types = $5`,
			c.config.Name, b.worker, rebuildLease.Microseconds(), c.build.revision, c.build.types)
		if taken > 0 {
			b.job, err = scanRebuild(tx, c.config.Name)
		}
		return err
	})
	if err == nil && taken > 0 {
		err = b.leased(ctx)
	}
	return cmp.Or(err, b.dropShadowsIfEnded(ctx))
}

func (b *rebuilder) leased(ctx context.Context) error {
	work, stop := context.WithCancelCause(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for retry.Sleep(work, rebuildLease/4) {
			if err := b.fenced(work, func(*sqldb.Tx) error { return nil }); errors.Is(err, errRebuildLost) {
				stop(err)
			}
		}
	})
	unfit := cmp.Or(b.checkRebuildable(b.archive), b.checkOptions())
	err := unfit
	if err == nil {
		err = b.work(work)
	}
	if errors.Is(context.Cause(work), errRebuildLost) || errors.Is(err, errRebuildLost) {
		err = nil
	}
	stop(nil)
	renewing.Wait()

	// A fill that ended here would let the consumer go live without its history.
	failed := unfit != nil || needsAFix(err) && !b.job.Fill
	problem := held.ErrorText(err)
	if ctx.Err() != nil {
		failed, problem = false, ""
	}
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), rebuildLease)
	defer cancel()
	_, unrecorded := b.db.Exec(last, `UPDATE postrider.rebuilds SET lease_until = 0, frozen_until = 0, error = $3,
		state = CASE WHEN $4 THEN 'failed' ELSE state END WHERE consumer = $1 AND worker = $2 AND `+underWay, b.config.Name, b.worker, problem, failed)
	if failed {
		return unrecorded // the row has the cause, which may quote a payload and so is not logged
	}
	return err
}

func needsAFix(err error) bool { return outbox.IsPermanent(err) || causedByData(err) }

// takeRebuild is workOnRebuild for Run, whose errors are logged and so must quote no payload.
func (c *Consumer) takeRebuild(ctx context.Context) error {
	err := c.workOnRebuild(ctx, c.config.Archive)
	if needsAFix(err) {
		return errors.New("the fill cannot go on; 'postrider rebuild show' gives the cause")
	}
	return err
}

// fenced runs fn in a transaction that commits only while the rebuild is this worker's.
func (b *rebuilder) fenced(ctx context.Context, fn func(*sqldb.Tx) error) error {
	return b.slow.Update(ctx, func(tx *sqldb.Tx) error {
		return inTurn(func() error { return tx.Guard(frozenAfter) }, func() error { return b.renew(tx) }, func() error { return fn(tx) })
	})
}

// exec is fenced for one statement, whose first argument is the consumer's name.
func (b *rebuilder) exec(ctx context.Context, query string, args ...any) error {
	return b.fenced(ctx, func(tx *sqldb.Tx) error {
		_, err := tx.Exec(query, append([]any{b.config.Name}, args...)...)
		return err
	})
}

func (b *rebuilder) renew(tx *sqldb.Tx) error {
	renewed, err := tx.Exec(`UPDATE postrider.rebuilds SET lease_until = {now} + $3, updated_at = {now}
		WHERE consumer = $1 AND worker = $2 AND `+underWay, b.config.Name, b.worker, rebuildLease.Microseconds())
	if err == nil && renewed == 0 {
		return errRebuildLost
	}
	return err
}

// set assigns to the rebuild's row, within a fenced transaction. Arguments start at $2.
func (b *rebuilder) set(tx *sqldb.Tx, assignments string, args ...any) error {
	_, err := tx.Exec(`UPDATE postrider.rebuilds SET `+assignments+` WHERE consumer = $1`, append([]any{b.config.Name}, args...)...)
	return err
}

func (b *rebuilder) work(ctx context.Context) error {
	if b.job.State == RebuildRequested {
		if err := b.createShadows(ctx); err != nil {
			return err
		}
	}
	switch {
	case b.job.State == RebuildWaiting && !b.job.Options.Accept:
		_, err := b.catchUp(ctx) // which keeps the backlog short, and lets erasures reach the shadow
		return err
	case b.job.State == RebuildRequested || b.job.State == RebuildFolding:
		if err := b.foldHistory(ctx); err != nil {
			return err
		}
	}
	for {
		if cutOver, err := b.compare(ctx); err != nil || !cutOver {
			return err
		}
		if err := b.cutOver(ctx); !errors.Is(err, ErrDifferences) {
			return err
		}
	}
}

func (b *rebuilder) shadowName(n int) string {
	return fmt.Sprintf("%s%sshadow_%x_%d", b.db.Schema, b.db.Pick(".", "_"), uint32(b.db.LockKey(b.config.Name)), n)
}

func (b *rebuilder) createShadows(ctx context.Context) error {
	var total int64
	err := b.eachPage(ctx, "", func(targets []target) error {
		for _, t := range targets {
			total += t.version
		}
		return nil
	})
	if err != nil {
		return err
	}
	return b.fenced(ctx, func(tx *sqldb.Tx) error {
		if err := b.dropShadows(tx, b.job.shadows); err != nil {
			return err
		}
		for t, shadow := range b.shadows {
			if err := shadow.CreateLike(tx, t); err != nil {
				return fmt.Errorf("create the shadow of %s: %w", t.Name, err)
			}
		}
		return b.set(tx, `state = 'folding', shadows = $2, total = $3`, len(b.tables), total)
	})
}

func (b *rebuilder) dropShadows(tx *sqldb.Tx, count int) error {
	for n := range count {
		if _, err := tx.Exec(`DROP TABLE IF EXISTS ` + rows.Quote(b.shadowName(n))); err != nil {
			return err
		}
	}
	_, err := tx.Exec(`DELETE FROM postrider.shadow_versions WHERE consumer = $1`, b.config.Name)
	return err
}

func (b *rebuilder) dropShadowsIfEnded(ctx context.Context) error {
	return b.slow.Update(ctx, func(tx *sqldb.Tx) error {
		var count int
		err := tx.Row(`SELECT shadows FROM postrider.rebuilds WHERE consumer = $1 AND NOT (`+underWay+`) FOR UPDATE`, b.config.Name).Scan(&count)
		if errors.Is(err, sql.ErrNoRows) {
			return nil
		}
		if err == nil {
			_, err = tx.Exec(`DELETE FROM postrider.shadow_backlog WHERE consumer = $1`, b.config.Name)
		}
		if err != nil {
			return err
		}
		return inTurn(func() error { return b.dropShadows(tx, count) }, func() error { return b.set(tx, `shadows = 0`) })
	})
}

func (b *rebuilder) checkOptions() error {
	if streamType := b.job.Options.Stream.Type; b.oneStream() && !b.hasTableFor(streamType) {
		return fmt.Errorf("none of its tables has a row for each stream of type %q", streamType)
	}
	for _, name := range b.job.Options.Columns {
		if !slices.ContainsFunc(b.tables, func(t *rows.Table) bool { return t.HasColumn(name) }) {
			return fmt.Errorf("none of its tables has a column %q", name)
		}
	}
	return nil
}
