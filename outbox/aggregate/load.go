package aggregate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

// ErrErased reports an aggregate whose events have been erased.
var ErrErased = errors.New("its history has been erased")

var conflictBackoff = retry.Backoff{Min: time.Millisecond, Max: 100 * time.Millisecond}

// Load folds what is committed of a stream, from its best snapshot. It uses a
// connection of its own, so call it before beginning the transaction for Save.
// Missing history gives [outbox.ErrPruned] or [ErrErased].
func (r *Repository[S]) Load(ctx context.Context, tenant, id string) (Root[S], error) {
	return r.load(ctx, tenant, id, r.config.SnapshotEvery)
}

// A folding is a state on its way through a stream.
type folding[S any] struct {
	state   S
	version int64
	skipped []string
	folded  int
	// lacks says why the state is partial. Only a baseline makes it whole again.
	lacks error
}

func (r *Repository[S]) load(ctx context.Context, tenant, id string, snapshotAfter int) (Root[S], error) {
	root := Root[S]{Stream: outbox.Stream{Tenant: tenant, Type: r.config.StreamType, ID: id}}
	f, err := r.foldStream(ctx, root.Stream)
	if err != nil {
		return Root[S]{}, fmt.Errorf("aggregate: load %q: %w", root.Stream, err)
	}
	if f.folded >= snapshotAfter && !r.config.NoSnapshots {
		root.due = r.encode(root.Stream, f)
	}
	root.State, root.Version = f.state, f.version
	return root, nil
}

// foldStream tries each place from which the stream could be read, the cheapest first.
func (r *Repository[S]) foldStream(ctx context.Context, stream outbox.Stream) (*folding[S], error) {
	rec, err := r.readRecent(ctx, stream)
	if err != nil {
		return nil, err
	}
	f := r.restore(rec.snapshots, r.decode)
	if f == nil {
		f = &folding[S]{}
	}
	for i := range rec.events {
		if m := &rec.events[i]; m.Version == f.version+1 {
			if err := r.fold(f, m); err != nil {
				return nil, err
			}
		}
	}
	if f.version == rec.head {
		return f, f.lacks
	}
	err = r.foldRest(ctx, stream, f)
	pruned, ok := errors.AsType[*outbox.PrunedError](err)
	if !ok {
		return f, err
	}
	head := pruned.Heads[0]
	if head.Baseline > 0 {
		f = &folding[S]{version: head.Baseline - 1, lacks: pruned}
		if err = r.foldRest(ctx, stream, f); !errors.Is(err, outbox.ErrPruned) {
			return f, err
		}
	}
	if f = r.restore(rec.snapshots, r.upgrade); f != nil {
		f.folded = r.config.SnapshotEvery // so that the next save stores it in this build's shape
		return f, r.foldRest(ctx, stream, f)
	}
	if head.Erased > 0 && head.Erased == head.Version {
		return nil, ErrErased
	}
	return nil, fmt.Errorf("%w, and this build can start from no snapshot or baseline after that", pruned)
}

func (r *Repository[S]) foldRest(ctx context.Context, stream outbox.Stream, f *folding[S]) error {
	err := r.store.Fetch(ctx, []outbox.Span{{Stream: stream, From: f.version + 1}}, func(batch []outbox.Message) error {
		for i := range batch {
			if err := r.fold(f, &batch[i]); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return f.lacks
}

func (r *Repository[S]) fold(f *folding[S], m *outbox.Message) error {
	fold, mapped := r.folds[m.Type]
	if m.Baseline && mapped && !m.Erased {
		*f = folding[S]{folded: f.folded}
	}
	f.version = m.Version
	f.folded++
	switch {
	case m.Erased:
		f.lacks = ErrErased
	case f.lacks != nil:
	case mapped:
		if err := fold.apply(&f.state, m); err != nil {
			return fmt.Errorf("version %d (%s): %w", m.Version, m.Type, err)
		}
	case !slices.Contains(f.skipped, m.Type):
		f.skipped = append(f.skipped, m.Type)
	}
	return nil
}
