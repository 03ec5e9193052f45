package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

// RebuildOptions says what a rebuild does. With the zero value, it folds all of
// history into shadow tables and cuts over only if they equal the live ones.
type RebuildOptions struct {
	// Accept cuts over whatever the differences are.
	Accept bool `json:"accept,omitempty"`
	// CompareOnly reconciles: it reports the differences and changes nothing.
	CompareOnly bool `json:"compare_only,omitempty"`
	// Stream, if set, limits the work to one stream, which must feed no shared rows.
	Stream outbox.Stream `json:"stream,omitzero"`
	// Columns are those whose distribution is compared, in every table that has
	// them. The default is "status".
	Columns []string `json:"columns,omitempty"`
	// Revision, if set, is the one that the running build must have.
	Revision int `json:"revision,omitempty"`
	// Archive, if set, replaces the consumer's own in a call of [Consumer.Rebuild].
	Archive outbox.Archive `json:"-"`
}

// RebuildState is the stage that a rebuild has reached.
type RebuildState string

// The stages.
const (
	RebuildRequested RebuildState = "requested" // no process has taken it yet
	RebuildFolding   RebuildState = "folding"
	RebuildComparing RebuildState = "comparing"
	RebuildWaiting   RebuildState = "waiting" // for its differences to be accepted
	RebuildDone      RebuildState = "done"
	RebuildCancelled RebuildState = "cancelled"
	RebuildFailed    RebuildState = "failed"
)

// Ended reports whether the rebuild is over.
func (s RebuildState) Ended() bool {
	return s == RebuildDone || s == RebuildCancelled || s == RebuildFailed
}

// A Rebuild is the progress or the result of a consumer's latest rebuild.
type Rebuild struct {
	State    RebuildState   `json:"state"`
	Options  RebuildOptions `json:"options"`
	Revision int            `json:"revision"`
	// Fill is set if the consumer had applied nothing. It then takes no messages until the rebuild ends.
	Fill bool `json:"fill"`
	// Working is set while a process has the rebuild in hand.
	Working bool `json:"working"`
	// Done and Total count events, and Rate is in events a second.
	Done  int64   `json:"done"`
	Total int64   `json:"total"`
	Rate  float64 `json:"rate"`
	// PausedFor is how long the cutover held up the live consumer.
	PausedFor time.Duration `json:"paused_ns"`
	StartedAt time.Time     `json:"started_at"`
	UpdatedAt time.Time     `json:"updated_at"`
	// Error says why it failed, or why it is not moving.
	Error string `json:"error,omitempty"`
	// Tables is the comparison, once one has been made.
	Tables []TableComparison `json:"tables,omitempty"`

	id, types, afterLane string
	shadows              int
}

// Differences counts the rows that are missing, extra or different.
func (r Rebuild) Differences() (n int64) {
	for _, t := range r.Tables {
		n += t.Missing + t.Extra + t.Different
	}
	return n
}

// A TableComparison sets a live table against a fresh fold of the same versions.
type TableComparison struct {
	Table       string `json:"table"`
	LiveRows    int64  `json:"live_rows"`
	RebuiltRows int64  `json:"rebuilt_rows"`
	// Missing rows are only in the fold, and Extra ones only in the live table.
	Missing   int64 `json:"missing"`
	Extra     int64 `json:"extra"`
	Different int64 `json:"different"`
	// Values is the distribution of the chosen columns, up to 50 values of each.
	// It quotes rows, so any erasure clears it, and Examples too.
	Values []ValueCount `json:"values,omitempty"`
	// Examples are up to 20 rows of each kind of difference.
	Examples []RowDifference `json:"examples,omitempty"`
}

// A ValueCount is how many rows have one value in a column.
type ValueCount struct {
	Column  string `json:"column"`
	Value   string `json:"value"`
	Live    int64  `json:"live"`
	Rebuilt int64  `json:"rebuilt"`
}

// A RowDifference is a row that is "missing", "extra" or "different".
type RowDifference struct {
	Kind    string             `json:"kind"`
	Key     []string           `json:"key"`
	Columns []ColumnDifference `json:"columns,omitempty"`
}

// A ColumnDifference gives both values as text.
type ColumnDifference struct {
	Column  string `json:"column"`
	Live    string `json:"live"`
	Rebuilt string `json:"rebuilt"`
}

// ErrDifferences reports that a fresh fold differs from the live rows, which were left as they are.
var ErrDifferences = errors.New("the live rows differ from a fresh fold")

// ErrCannotRebuild is in every refusal to start a rebuild, before the reason.
var ErrCannotRebuild = errors.New("it cannot be rebuilt")

var errUnordered = fmt.Errorf("%w: some rows were folded from messages with no stream, which no archive serves", ErrCannotRebuild)

// Rebuild folds the Archive into shadow tables, in this process, while the
// consumer goes on serving and consuming. It compares them with the live tables
// at equal versions, and writes the differences into those in one transaction.
// Only projections run.
//
// Differences stop it with [ErrDifferences]; call it again with Accept, or call
// [CancelRebuild]. It resumes a rebuild that was interrupted. On a consumer that
// has applied nothing, it fills the tables from all of history.
func (c *Consumer) Rebuild(ctx context.Context, options RebuildOptions) (Rebuild, error) {
	var started Rebuild
	archive := cmp.Or(options.Archive, c.config.Archive)
	err := cmp.Or(c.checkRebuildable(archive), c.register(ctx))
	if err == nil {
		started, err = requestRebuild(ctx, c.db, c.config.Name, options, c.build)
	}
	for latest := started; err == nil; {
		if err = c.workOnRebuild(ctx, archive); err != nil {
			break
		}
		if latest, err = readRebuild(ctx, c.db, c.config.Name); err != nil {
			break
		}
		switch {
		case latest.id != started.id || latest.State == RebuildCancelled:
			return latest, c.named(errors.New("the rebuild was cancelled"))
		case latest.State == RebuildFailed:
			return latest, c.named(fmt.Errorf("the rebuild failed: %s", latest.Error))
		case latest.State == RebuildWaiting && !latest.Options.Accept,
			latest.State == RebuildDone && options.CompareOnly && latest.Differences() > 0:
			return latest, c.named(ErrDifferences)
		case latest.State == RebuildDone:
			return latest, nil
		case !retry.Sleep(ctx, 100*time.Millisecond): // another process has it
			err = ctx.Err()
		}
	}
	return started, c.named(err)
}

// Reconcile is [Consumer.Rebuild] without the cutover. It returns
// [ErrDifferences] if any row is missing, extra or different; Rebuild with Accept fixes them.
func (c *Consumer) Reconcile(ctx context.Context) (Rebuild, error) {
	return c.Rebuild(ctx, RebuildOptions{CompareOnly: true})
}

func (c *Consumer) checkRebuildable(archive outbox.Archive) error {
	switch {
	case len(c.tables) == 0:
		return fmt.Errorf("%w: it has no projections", ErrCannotRebuild)
	case c.config.Ungated:
		return fmt.Errorf("%w: it is Ungated, so nothing says which events its rows stand for", ErrCannotRebuild)
	case archive == nil:
		return fmt.Errorf("%w: it has no Archive", ErrCannotRebuild)
	}
	return nil
}
