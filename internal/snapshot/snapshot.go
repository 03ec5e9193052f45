// Package snapshot is the stored form of aggregates' snapshots, which loading,
// export, import and retention share.
package snapshot

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"time"

	"github.com/postrider/postrider/outbox"
)

// A Snapshot is an aggregate's state after some of its stream's events.
type Snapshot struct {
	Stream outbox.Stream
	// Position is drawn from the log's sequence.
	Position int64
	Type     string
	StoredAt time.Time
	// Metadata is a JSON object, kept as it was written or imported.
	Metadata []byte
	Payload  []byte
}

// Metadata is what this build understands of a snapshot's metadata.
type Metadata struct {
	Version int64 `json:"SnapshotVersion"`
	// IsRevision says that Version counts every event of the stream. Other
	// writers may have counted only those that they could map.
	IsRevision bool `json:"SnapshotVersionIsRevision"`
	// Skipped lists the event types that the fold passed over.
	Skipped []string `json:"SkippedTypes,omitempty"`
	// Shape and Checksum are empty in other writers' snapshots.
	Shape    string `json:"SnapshotShape,omitempty"`
	Checksum string `json:"SnapshotChecksum,omitempty"`
}

// Parse reads metadata. Only JSON true counts as the mark.
func Parse(text []byte) (Metadata, error) {
	var read struct {
		Metadata
		Mark json.RawMessage `json:"SnapshotVersionIsRevision"`
	}
	if err := json.Unmarshal(text, &read); err != nil || read.Version < 1 {
		return Metadata{}, errors.New(`a snapshot's metadata must be an object whose "SnapshotVersion" is a whole number from 1`)
	}
	read.IsRevision = string(read.Mark) == "true"
	return read.Metadata, nil
}

// Seal returns the metadata's text, with a checksum of the payload.
func (m Metadata) Seal(payload []byte) []byte {
	m.Checksum = m.sum(payload)
	text, _ := json.Marshal(m) // strings and numbers always encode
	return text
}

// Intact reports whether the payload and version are those that were sealed, if they were.
func (m Metadata) Intact(payload []byte) bool {
	return m.Checksum == "" || m.Checksum == m.sum(payload)
}

func (m Metadata) sum(payload []byte) string {
	return fmt.Sprintf("%08x", crc32.Update(uint32(m.Version), crc32.IEEETable, payload))
}

// Complete reports whether the snapshot can stand in for every event up to its version.
func (m Metadata) Complete() bool { return m.IsRevision && len(m.Skipped) == 0 }
