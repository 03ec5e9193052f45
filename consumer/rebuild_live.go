package consumer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/postrider/postrider/internal/sqldb"
)

var (
	errFrozen  = errors.New("a rebuild is cutting over")
	errFilling = fmt.Errorf("%w while it fills from history", ErrPaused)
)

// rebuildView is what a round knows of rebuilds.
type rebuildView struct{ shadowed, unordered, recorded bool }

// checkRebuild keeps a round from tables that it must not write to now.
func (r *round) checkRebuild() error {
	if r.effects {
		return nil
	}
	var built build
	var filling, frozen bool
	err := r.tx.Row(sqldb.Hot+`SELECT v.revision, rebuilt_types, unordered, state IS NOT NULL,
			coalesce(`+underWay+`, false), coalesce(fill AND `+underWay+`, false), coalesce(frozen_until > {now}, false)
		FROM postrider.revisions v LEFT JOIN postrider.rebuilds USING (consumer) WHERE consumer = $1`, r.config.Name).
		Scan(&built.revision, &built.types, &r.rebuild.unordered, &r.rebuild.recorded, &r.rebuild.shadowed, &filling, &frozen)
	switch {
	case err != nil:
		r.startedAt.Store(nil) // the row may have been lost in a restore
		return err
	case filling:
		return errFilling
	case frozen:
		return errFrozen
	}
	return r.build.checkAgainst(built)
}

// noteForRebuild tells a rebuild which streams the round has moved, in the same
// transaction. So wherever that backlog is empty, shadow and live versions are equal.
func (r *round) noteForRebuild() error {
	moved := sqldb.NewSet("lane text")
	for _, l := range r.sorted {
		if r.rebuild.shadowed && l.stream && l.moved {
			moved.Add(l.key)
		}
	}
	var err error
	if moved.Len() > 0 {
		_, err = r.tx.Exec(`INSERT INTO postrider.shadow_backlog (consumer, lane) SELECT $1, lane FROM {set}`, r.config.Name, moved)
	}
	if err == nil && !r.rebuild.unordered && slices.ContainsFunc(r.applying, projectsWithNoStream) {
		_, err = r.tx.Exec(`UPDATE postrider.revisions SET unordered = true WHERE consumer = $1`, r.config.Name)
	}
	if err == nil && r.rebuild.recorded && slices.ContainsFunc(r.applying, isErased) {
		_, err = r.tx.Exec(`UPDATE postrider.rebuilds SET quoted_comparison = '',
			error = CASE WHEN state = 'failed' THEN 'an erasure has since removed the cause, which may have quoted a payload' ELSE '' END
			WHERE consumer = $1 AND (quoted_comparison <> '' OR error <> '')`, r.config.Name)
	}
	return err
}

func projectsWithNoStream(it *item) bool {
	return !it.HasStream() && slices.ContainsFunc(it.calls, func(c call) bool { return c.table != nil })
}
