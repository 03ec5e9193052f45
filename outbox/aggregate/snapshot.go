package aggregate

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// stored is a snapshot as it was read.
type stored struct {
	snapshot.Metadata
	position     int64
	snapshotType string
	payload      []byte
}

// restore starts from the first snapshot that read accepts, or returns nil. It
// passes over one whose fold skipped a type that this build maps.
func (r *Repository[S]) restore(snapshots []stored, read func(stored) (S, error)) *folding[S] {
	for _, s := range snapshots {
		if slices.ContainsFunc(s.Skipped, func(eventType string) bool { return r.folds[eventType].apply != nil }) {
			continue
		}
		if state, err := read(s); err == nil {
			return &folding[S]{state: state, version: s.Version, skipped: s.Skipped}
		}
	}
	return nil
}

var errOtherShape = errors.New("the snapshot is of another type or shape")

func (r *Repository[S]) decode(s stored) (state S, err error) {
	if s.snapshotType != r.config.SnapshotType || s.Shape != "" && s.Shape != r.shape ||
		!json.Valid(s.payload) || string(s.payload) == "null" && s.Checksum == "" {
		return state, errOtherShape
	}
	decoder := json.NewDecoder(bytes.NewReader(s.payload))
	decoder.DisallowUnknownFields() // all that can be checked of another writer's shape
	err = decoder.Decode(&state)
	return state, err
}

func (r *Repository[S]) upgrade(s stored) (state S, err error) {
	if r.config.UpgradeSnapshot == nil {
		return state, errOtherShape
	}
	return r.config.UpgradeSnapshot(s.snapshotType, s.payload)
}

// encode returns nil for a state that JSON cannot hold, such as one with a NaN or
// with text that is not UTF-8. Its stream is then folded every time.
func (r *Repository[S]) encode(stream outbox.Stream, f *folding[S]) *snapshot.Snapshot {
	payload, err := json.Marshal(&f.state)
	if err != nil || textChanged(&f.state, payload) {
		return nil
	}
	metadata := snapshot.Metadata{Version: f.version, IsRevision: true, Skipped: f.skipped, Shape: r.shape}
	return &snapshot.Snapshot{Stream: stream, Type: r.config.SnapshotType, StoredAt: time.Now(), Metadata: metadata.Seal(payload), Payload: payload}
}

// textChanged tells a U+FFFD that JSON put for bad bytes from one that the state has.
func textChanged[S any](state *S, payload []byte) bool {
	if !bytes.Contains(payload, []byte("\uFFFD")) {
		return false
	}
	back := new(S)
	return json.Unmarshal(payload, back) != nil || !reflect.DeepEqual(state, back)
}

// storeSnapshot replaces a stream's older snapshots, whose row tx has locked. One
// that skipped events never replaces a complete one, which retention may have
// relied on and which a newer build may need.
func (r *Repository[S]) storeSnapshot(ctx context.Context, tx outbox.Tx, s snapshot.Snapshot) error {
	metadata, err := snapshot.Parse(s.Metadata)
	if err != nil {
		return err
	}
	positions, err := snapshot.DrawPositions(ctx, r.db, tx, 1)
	if err != nil {
		return err
	}
	s.Position = positions[0]
	if err := r.db.QueryIn(ctx, tx, nil, `DELETE FROM postrider.snapshots WHERE `+ofStream+` AND version <= $4 AND ($5 OR NOT complete)`,
		s.Stream.Tenant, s.Stream.Type, s.Stream.ID, metadata.Version, metadata.Complete()); err != nil {
		return err
	}
	return snapshot.Insert(ctx, r.db, tx, s)
}

// Snapshot stores a snapshot of an aggregate's latest version now, unless it has
// one. Use it for a policy of your own, or to let an idle stream be pruned.
func (r *Repository[S]) Snapshot(ctx context.Context, tenant, id string) error {
	root, err := r.load(ctx, tenant, id, 1)
	if err != nil || root.due == nil {
		return err
	}
	err = r.db.Update(ctx, func(tx *sqldb.Tx) error {
		var erased int64
		if err := tx.Row(`SELECT erased FROM postrider.streams WHERE `+ofStream+` FOR UPDATE`,
			tenant, r.config.StreamType, id).Scan(&erased); err != nil {
			return err
		}
		if erased >= root.Version {
			return ErrErased // since it was loaded
		}
		return r.storeSnapshot(ctx, tx.SQL, *root.due)
	})
	if err != nil {
		return fmt.Errorf("aggregate: snapshot %q: %w", root.Stream, err)
	}
	return nil
}
