package consumer

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

// ErrOutdated ends [Consumer.Run] in a build that is older than the one which
// last rebuilt the tables, and so must not write to them.
var ErrOutdated = errors.New("its tables were rebuilt by a newer build; to go back to this code, give it a higher Revision")

// buildSilence is how long a build may go unseen before it counts as gone.
const buildSilence = 5 * time.Second

// A build is what tells one version of a consumer's projections from another.
type build struct {
	revision int
	types    string // JSON: the event types that its projections handle
}

func (r *routing) projectedTypes() []string {
	return slices.DeleteFunc(slices.Clone(r.known), func(eventType string) bool {
		return !slices.ContainsFunc(r.byType[eventType], func(h *Handler) bool { return h.table != nil })
	})
}

func newBuild(revision int, r *routing) build {
	types, _ := json.Marshal(append([]string{}, r.projectedTypes()...)) // strings always encode
	return build{revision, string(types)}
}

// checkAgainst returns ErrOutdated if b would undo what built has done.
func (b build) checkAgainst(built build) error {
	if b.revision < built.revision {
		return ErrOutdated
	}
	if b.revision > built.revision || built.types == b.types || built.types == "[]" {
		return nil
	}
	var mine, theirs []string
	if err := errors.Join(json.Unmarshal([]byte(b.types), &mine), json.Unmarshal([]byte(built.types), &theirs)); err != nil {
		return err
	}
	if slices.ContainsFunc(theirs, func(eventType string) bool { return !slices.Contains(mine, eventType) }) {
		return ErrOutdated
	}
	return nil
}

// registerBuild records the revision of a new consumer, and has it filled if asked.
func (c *Consumer) registerBuild(tx *sqldb.Tx) error {
	own := c.build
	created, err := tx.Exec(`INSERT INTO postrider.revisions (consumer, revision, build_revision, build_types) VALUES ($1, $2, $2, $3)
		ON CONFLICT DO NOTHING`, c.config.Name, own.revision, own.types)
	if err != nil || created == 0 || !c.config.FillFromHistory {
		return err
	}
	return insertRebuild(tx, c.config.Name, RebuildOptions{}, own)
}

// advertise says that this build is running, unless a newer one is, and signals
// if a rebuild wants it.
func (c *Consumer) advertise(ctx context.Context, rebuildDue signal) error {
	const newest = `(build_seen_at < {now} - $4 OR (build_revision, length(build_types)) <= ($2, length($3)))`
	built := c.build
	var wanted, foreign bool
	err := c.db.Update(ctx, func(tx *sqldb.Tx) error {
		return tx.Row(`UPDATE postrider.revisions SET
				build_revision = CASE WHEN `+newest+` THEN $2 ELSE build_revision END,
				build_types = CASE WHEN `+newest+` THEN $3 ELSE build_types END,
				build_seen_at = CASE WHEN `+newest+` THEN {now} ELSE build_seen_at END
			WHERE consumer = $1 RETURNING revision, rebuilt_types,
				EXISTS (SELECT 1 FROM postrider.rebuilds b WHERE b.consumer = $1
					AND CASE WHEN `+underWay+` THEN b.revision = $2 AND b.types = $3 AND lease_until <= {now} ELSE shadows > 0 END),
				EXISTS (SELECT 1 FROM postrider.rebuilds b WHERE b.consumer = $1 AND `+underWay+` AND (b.revision <> $2 OR b.types <> $3))`,
			c.config.Name, c.build.revision, c.build.types, buildSilence.Microseconds()).Scan(&built.revision, &built.types, &wanted, &foreign)
	})
	if err = cmp.Or(err, c.build.checkAgainst(built)); err == nil && wanted {
		rebuildDue.send()
	} else if err == nil && foreign {
		err = c.db.Update(ctx, c.settleOrphan)
	}
	return err
}

// settleOrphan deals with a rebuild whose build has gone. A fill, for which the
// consumer waits, starts again under this build. Any other would collect its
// backlog for ever, and fails if this build is the successor.
func (c *Consumer) settleOrphan(tx *sqldb.Tx) error {
	var gone build
	var fill bool
	name := c.config.Name
	err := tx.Row(`SELECT revision, types, fill FROM postrider.rebuilds WHERE consumer = $1 AND `+underWay+`
		AND (revision <> $2 OR types <> $3) AND updated_at < {now} - $4 FOR UPDATE SKIP LOCKED`,
		name, c.build.revision, c.build.types, buildSilence.Microseconds()).Scan(&gone.revision, &gone.types, &fill)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return nil
	case err != nil:
	case fill && c.checkRebuildable(c.config.Archive) == nil:
		err = insertRebuild(tx, name, RebuildOptions{}, c.build)
	case !fill && c.build.checkAgainst(gone) == nil:
		_, err = tx.Exec(`UPDATE postrider.rebuilds SET state = 'failed', error = 'a newer build has replaced the one that it was for',
			frozen_until = 0, shadows = greatest(shadows, 1) WHERE consumer = $1`, name)
	}
	return err
}
