package tickets

import (
	"cmp"
	"context"
	"database/sql"
	"strconv"
	"strings"

	"github.com/postrider/postrider/outbox/archive"
)

// Backfill appends a [Baseline] for each ticket that has no events, which is a
// row with version 0. It is safe beside live commands, and goes on from where an
// earlier run of the same Name stopped. It supplies the config's Read and
// Appended, and the Name "tickets" unless another is given.
func (r *Repository) Backfill(ctx context.Context, config archive.BackfillConfig) (archive.BackfillProgress, error) {
	config.Name, config.Read, config.Appended = cmp.Or(config.Name, "tickets"), readBaselines, markBackfilled
	return archive.Backfill(ctx, r.store, config)
}

func readBaselines(ctx context.Context, tx *sql.Tx, after string, limit int) ([]archive.Baseline, error) {
	afterID, err := strconv.ParseInt(cmp.Or(after, "0"), 10, 64)
	if err != nil {
		return nil, err
	}
	states, err := list(ctx, tx, `id > $1 ORDER BY id LIMIT $2`, afterID, limit)
	rows := make([]archive.Baseline, len(states))
	for i, s := range states {
		if rows[i] = (archive.Baseline{Key: s.ID.String(), Stream: s.Stream()}); s.Version == 0 {
			rows[i].Event = baselineOf(s)
		}
	}
	return rows, err
}

func markBackfilled(ctx context.Context, tx *sql.Tx, rows []archive.Baseline) error {
	// A baseline is version 1, unless history was imported for its ticket.
	byVersion := map[int64][]string{}
	for _, row := range rows {
		byVersion[row.Version] = append(byVersion[row.Version], row.Key) // digits, from readBaselines
	}
	for version, ids := range byVersion {
		if _, err := tx.ExecContext(ctx, `UPDATE tickets SET version = $1 WHERE id IN (`+strings.Join(ids, ",")+`)`, version); err != nil {
			return err
		}
	}
	return nil
}

func baselineOf(s State) Baseline {
	return Baseline{TicketID: s.ID, Requester: s.Requester, Subject: s.Subject, Priority: s.Priority, Status: s.Status,
		Assignee: s.Assignee, OpenedAt: s.OpenedAt, ClosedAt: s.ClosedAt, UpdatedAt: s.UpdatedAt}
}
