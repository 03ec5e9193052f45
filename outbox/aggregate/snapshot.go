package aggregate

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

type stored struct {
	snapshot.Snapshot
	metadata snapshot.Metadata
}

// trustedSnapshots returns those that this build could read on from, the latest first.
func (r *Repository[S]) trustedSnapshots(ctx context.Context, stream outbox.Stream) (trusted []stored, err error) {
	if r.config.NoSnapshots {
		return nil, nil
	}
	err = r.db.View(ctx, func(tx *sqldb.Tx) error {
		var intact []stored
		if err := snapshot.Of(tx, []outbox.Stream{stream}, func(s snapshot.Snapshot) error {
			metadata, unreadable := snapshot.Parse(s.Metadata)
			nowMapped := slices.ContainsFunc(metadata.Skipped, func(eventType string) bool { return r.folds[eventType].apply != nil })
			if unreadable == nil && metadata.Intact(s.Payload) && !nowMapped {
				intact = append(intact, stored{s, metadata})
			}
			return nil
		}); err != nil {
			return err
		}
		for _, s := range intact {
			ok, err := coversItsVersion(tx, s)
			if err != nil {
				return err
			}
			if ok {
				trusted = append(trusted, s)
			}
		}
		return nil
	})
	return trusted, err
}

// coversItsVersion reports whether a snapshot holds no event beyond its version.
// An unmarked one may have counted only the events that its writer could map, and
// to read on from it would then apply some twice. It cannot hold an event that
// was stored after it.
func coversItsVersion(tx *sqldb.Tx, s stored) (bool, error) {
	if s.metadata.IsRevision {
		return true, nil
	}
	var head int64
	var nextPosition sql.NullInt64
	err := tx.Row(`SELECT version, (SELECT position FROM postrider.messages
			WHERE tenant = $1 AND stream_type = $2 AND stream_id = $3 AND version > 0 AND version = $4)
		FROM postrider.streams WHERE tenant = $1 AND stream_type = $2 AND stream_id = $3`,
		s.Stream.Tenant, s.Stream.Type, s.Stream.ID, s.metadata.Version+1).Scan(&head, &nextPosition)
	return head == s.metadata.Version || nextPosition.Valid && nextPosition.Int64 > s.Position, err
}

// restore starts from the first snapshot that read accepts, or returns nil.
func (r *Repository[S]) restore(snapshots []stored, read func(stored) (S, error)) *folding[S] {
	for _, s := range snapshots {
		if state, err := read(s); err == nil {
			return &folding[S]{state: state, version: s.metadata.Version, skipped: s.metadata.Skipped}
		}
	}
	return nil
}

var errOtherShape = errors.New("the snapshot is of another type or shape")

func (r *Repository[S]) decode(s stored) (state S, err error) {
	if s.Type != r.config.SnapshotType || s.metadata.Shape != "" && s.metadata.Shape != r.shape ||
		!json.Valid(s.Payload) || string(s.Payload) == "null" && s.metadata.Checksum == "" {
		return state, errOtherShape
	}
	decoder := json.NewDecoder(bytes.NewReader(s.Payload))
	decoder.DisallowUnknownFields() // all that can be checked of another writer's shape
	err = decoder.Decode(&state)
	return state, err
}

func (r *Repository[S]) upgrade(s stored) (state S, err error) {
	if r.config.UpgradeSnapshot == nil {
		return state, errOtherShape
	}
	return r.config.UpgradeSnapshot(s.Type, s.Payload)
}

// encode returns nil for a state that JSON cannot hold, such as one with a NaN or
// with text that is not UTF-8. Its stream is then folded every time.
func (r *Repository[S]) encode(stream outbox.Stream, f *folding[S]) *snapshot.Snapshot {
	payload, err := json.Marshal(&f.state)
	if err != nil || bytes.Contains(payload, []byte(`\ufffd`)) {
		return nil
	}
	metadata := snapshot.Metadata{Version: f.version, IsRevision: true, Skipped: f.skipped, Shape: r.shape}
	return &snapshot.Snapshot{Stream: stream, Type: r.config.SnapshotType, StoredAt: time.Now(), Metadata: metadata.Seal(payload), Payload: payload}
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
	if err := r.db.QueryIn(ctx, tx, nil, `DELETE FROM postrider.snapshots
		WHERE tenant = $1 AND stream_type = $2 AND stream_id = $3 AND version <= $4 AND ($5 OR NOT complete)`,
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
		if err := tx.Row(`SELECT erased FROM postrider.streams WHERE tenant = $1 AND stream_type = $2 AND stream_id = $3 FOR UPDATE`,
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
