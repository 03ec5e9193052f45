package aggregate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/postrider/postrider/internal/bind"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A Fold applies one type of event to a state S. Make one with [On].
type Fold[S any] struct {
	eventType string
	apply     func(*S, *outbox.Message) error
	err       error
}

// On folds events of type E, whose zero value names the type. Payloads are bound
// by the rules that consumers use. A baseline is applied to an empty state.
func On[S any, E outbox.Event](apply func(state *S, event E)) Fold[S] {
	var zero E
	t := reflect.TypeFor[E]()
	switch t.Kind() {
	case reflect.Interface:
		return Fold[S]{err: fmt.Errorf("%s is an interface, and names no event type", t)}
	case reflect.Pointer:
		zero = reflect.New(t.Elem()).Interface().(E)
	}
	binder, err := bind.For(t)
	return Fold[S]{zero.EventType(), func(state *S, m *outbox.Message) error {
		var event E
		err := binder.Bind(m.ContentType, m.Payload, &event)
		if err == nil {
			apply(state, event)
		}
		return err
	}, err}
}

// Config describes an aggregate whose state is S. The zero S is its state before any event.
type Config[S any] struct {
	// StreamType is required.
	StreamType string
	Folds      []Fold[S]

	// SnapshotEvery is how many events a load must fold for the next save to store
	// a snapshot, 100 by default.
	SnapshotEvery int
	// NoSnapshots neither reads nor stores any. Otherwise S must keep all of its
	// state through encoding/json, which New checks.
	NoSnapshots bool
	// SnapshotType names the snapshots, and is StreamType by default. Change it when
	// a fold changes its meaning. A change to S's fields is noticed without that.
	SnapshotType string
	// UpgradeSnapshot, if set, reads a snapshot of another type or shape. It is used
	// only where the events that the snapshot covers have been pruned.
	UpgradeSnapshot func(snapshotType string, payload []byte) (S, error)
}

// A Root is an aggregate as it was loaded.
type Root[S any] struct {
	Stream outbox.Stream
	State  S
	// Version is the stream's revision, and 0 if it has no events.
	Version int64

	// due is encoded at load, so that no later change to State can get into it.
	due *snapshot.Snapshot
}

// A Repository loads and saves one type of aggregate. It is safe for concurrent use.
type Repository[S any] struct {
	store  *outbox.Store
	db     sqldb.DB
	config Config[S]
	folds  map[string]Fold[S]
	shape  string
}

// New checks a configuration. It does not connect.
func New[S any](store *outbox.Store, config Config[S]) (*Repository[S], error) {
	config.SnapshotType = cmp.Or(config.SnapshotType, config.StreamType)
	err := setting.Default("SnapshotEvery", &config.SnapshotEvery, 100)
	if store == nil || config.StreamType == "" || len(config.Folds) == 0 {
		return nil, errors.New("aggregate: a store, a StreamType and Folds are required")
	}
	r := &Repository[S]{store: store, db: sqldb.Of(store), config: config, folds: map[string]Fold[S]{}}
	for i, fold := range config.Folds {
		if _, taken := r.folds[fold.eventType]; fold.err == nil && (taken || fold.eventType == "") {
			fold.err = fmt.Errorf("the event type %q is empty, or folded twice", fold.eventType)
		}
		if r.folds[fold.eventType] = fold; fold.err != nil {
			err = errors.Join(err, fmt.Errorf("in Folds[%d]: %w", i, fold.err))
		}
	}
	if err == nil && !config.NoSnapshots {
		r.shape, err = shapeOf(reflect.TypeFor[S]())
	}
	if err != nil {
		return nil, fmt.Errorf("aggregate: %w", err)
	}
	return r, nil
}

// Save appends events in tx and returns the new version, or an
// [*outbox.ConflictError] if the stream has moved since root was loaded. It leaves
// root as it is, so after a rollback it can be called again.
func (r *Repository[S]) Save(ctx context.Context, tx outbox.Tx, root Root[S], events ...outbox.Event) (int64, error) {
	version, err := r.store.Append(ctx, tx, root.Stream, root.Version, events...)
	if err != nil || len(events) == 0 || root.due == nil || root.due.Stream != root.Stream {
		return version, err
	}
	if err := r.storeSnapshot(ctx, tx, *root.due); err != nil {
		return 0, fmt.Errorf("aggregate: snapshot %q: %w", root.Stream, err)
	}
	return version, nil
}

// Update loads an aggregate, and saves the events that decide returns in a
// transaction of their own. After a conflict it starts again, until ctx ends.
func (r *Repository[S]) Update(ctx context.Context, tenant, id string, decide func(Root[S]) ([]outbox.Event, error)) (version int64, err error) {
	for conflicts := 1; ; conflicts++ {
		root, err := r.Load(ctx, tenant, id)
		if err != nil {
			return 0, err
		}
		events, err := decide(root)
		if err != nil || len(events) == 0 {
			return root.Version, err
		}
		err = r.db.Update(ctx, func(tx *sqldb.Tx) (err error) {
			version, err = r.Save(ctx, tx.SQL, root, events...)
			return err
		})
		if _, conflict := errors.AsType[*outbox.ConflictError](err); !conflict || !retry.Sleep(ctx, conflictBackoff.Delay(conflicts, nil)) {
			return version, err
		}
	}
}
