package archive

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// ImportConfig holds an import's settings. The zero value is the defaults.
type ImportConfig struct {
	// Relay lets routes send the imported events. By default they pass over them.
	Relay bool
}

// Imported counts what became of a file's lines.
type Imported struct {
	Events    int64 `json:"events"`
	Snapshots int64 `json:"snapshots"`
	// Present lines were in the store already, or have been pruned from it.
	Present int64 `json:"present"`
	// Erased lines had content that was left out, because the store has erased it.
	Erased int64 `json:"erased"`
}

// LineError reports the line that made an import fail.
type LineError struct {
	Line int64
	Err  error
}

func (e *LineError) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }
func (e *LineError) Unwrap() error { return e.Err }

// importLock is held by an import, which erasures then wait for.
const importLock = "import"

// Import reads what [Export] writes, and keeps ids, versions, bytes and order.
// Each event must be its stream's next version, or identical to one that the
// store has. It runs in one transaction: after an error, nothing is imported.
func Import(ctx context.Context, store *outbox.Store, r io.Reader, config ImportConfig) (Imported, error) {
	im := importer{config: config, erasedInFile: map[outbox.Stream]int64{}, mustHear: map[string]bool{}}
	err := sqldb.Of(store).WithTimeout(0).Update(ctx, func(tx *sqldb.Tx) error {
		if err := errors.Join(tx.Guard(0), tx.Lock(importLock)); err != nil {
			return err
		}
		if err := readLines(store, r, func(lines []line) error { return im.importBatch(ctx, tx, lines) }); err != nil || !im.spread {
			return err
		}
		return blankStrays(ctx, tx)
	})
	if err != nil {
		return Imported{}, fmt.Errorf("archive: nothing was imported: %w", err)
	}
	return im.Imported, nil
}

type importer struct {
	Imported
	config ImportConfig
	// erasedInFile is how far the file's writer knew each stream to be erased.
	erasedInFile map[outbox.Stream]int64
	// mustHear has the tenants of relayed messages with no stream that the file has erased.
	mustHear map[string]bool
	spread   bool // an erasure in the file has reached the store

	// What the store has that bears on the current batch, with the batch's own additions.
	*writer
	events         map[string]*outbox.Message
	snapshotsOf    map[outbox.Stream][]snapshot.Snapshot
	tenantErasedAt map[string]time.Time
	newlyErased    map[outbox.Stream]int64
	newlyErasedIDs []string // of messages with no stream
}

func (im *importer) importBatch(ctx context.Context, tx *sqldb.Tx, lines []line) error {
	if err := im.lookUp(tx, lines); err != nil {
		return err
	}
	for i := range lines {
		l := &lines[i]
		take := im.takeEvent
		switch l.Kind {
		case kindSnapshot:
			take = im.takeSnapshot
		case kindPruned:
			take = im.takePruned
		}
		if err := take(l, im.heads[l.m.Stream]); err != nil {
			return &LineError{l.number, err}
		}
	}
	if err := im.flush(ctx); err != nil {
		return err
	}
	return im.spreadErasures(tx)
}

// spreadErasures makes the batch's erasures reach what the store had. Consumers
// that were sent some of a stream must hear of it, so its tombstones are relayed.
func (im *importer) spreadErasures(tx *sqldb.Tx) error {
	im.spread = im.spread || len(im.newlyErased)+len(im.newlyErasedIDs) > 0
	if len(im.newlyErasedIDs) > 0 {
		var known []*outbox.Message
		for _, id := range im.newlyErasedIDs {
			known = append(known, im.events[id])
		}
		if _, err := tx.Exec(blankMessages+`id = ANY($2)`, []byte{}, im.newlyErasedIDs); err != nil {
			return err
		}
		if err := blankHeld(tx, known); err != nil {
			return err
		}
	}
	if len(im.newlyErased) == 0 {
		return nil
	}
	if _, err := blank(tx, im.newlyErased); err != nil {
		return err
	}
	_, err := tx.Exec(`UPDATE postrider.messages SET flags = flags & ~4 WHERE position IN (SELECT t.position FROM `+
		tx.Probe("postrider.messages", sameStream+` AND t.version > 0 AND (t.version = s.high OR t.type = $1)`)+`
		WHERE EXISTS (SELECT 1 `+ofStream+` AND m.version > 0 AND m.flags & 4 = 0))`, outbox.TombstoneType, versionSet(im.newlyErased))
	return err
}

func (im *importer) lookUp(tx *sqldb.Tx, lines []line) (err error) {
	var streams, withSnapshots []outbox.Stream
	ids := sqldb.NewSet("id text")
	for _, l := range lines {
		if streams = append(streams, l.m.Stream); l.Kind == kindSnapshot {
			withSnapshots = append(withSnapshots, l.m.Stream)
		} else {
			ids.Add(l.m.ID)
		}
	}
	im.events, im.snapshotsOf = map[string]*outbox.Message{}, map[outbox.Stream][]snapshot.Snapshot{}
	im.newlyErased, im.newlyErasedIDs = map[outbox.Stream]int64{}, nil
	if im.writer, err = newWriter(tx, distinct(streams)); err != nil {
		return err
	}
	if im.tenantErasedAt, err = erasedTenants(tx, streams); err != nil {
		return err
	}
	if err := snapshot.Of(tx, distinct(withSnapshots), func(s snapshot.Snapshot) error {
		im.snapshotsOf[s.Stream] = append(im.snapshotsOf[s.Stream], s)
		return nil
	}); err != nil {
		return err
	}
	return tx.Query(func(rows *sql.Rows) error {
		l, err := scanLine(rows)
		im.events[l.m.ID] = &l.m
		return err
	}, `SELECT `+eventColumns+` FROM `+tx.Probe("postrider.messages", "t.id = s.id"), ids)
}

func (im *importer) takeEvent(l *line, h *head) error {
	m := &l.m
	if m.Erased {
		im.erasedInFile[m.Stream] = max(im.erasedInFile[m.Stream], m.Version)
	}
	if known := im.events[m.ID]; known != nil {
		if field := l.differsFrom(known); field != "" {
			return fmt.Errorf("the store has event %q with a different %s", m.ID, field)
		}
		if m.Erased && !known.Erased && !m.HasStream() {
			im.newlyErasedIDs = append(im.newlyErasedIDs, m.ID)
			im.mustHear[m.Stream.Tenant] = im.mustHear[m.Stream.Tenant] || !known.Imported
		}
		im.leaveOut(known.Erased && !m.Erased)
		return nil
	}
	switch {
	case !m.HasStream():
	case m.Version < h.oldest:
		im.leaveOut(m.Version <= h.erased && !m.Erased)
		return nil
	case m.Version <= h.version:
		return fmt.Errorf("stream %q has another event at version %d", m.Stream, m.Version)
	case m.Version > h.version+1:
		return fmt.Errorf("stream %q is at version %d, so version %d cannot be next", m.Stream, h.version, m.Version)
	}
	// A stream that has lived on since its tenant's erasure holds new data.
	if at, erased := im.tenantErasedAt[m.Stream.Tenant]; erased && !m.Erased && h.erased >= h.version && (!l.timed || !m.OccurredAt.After(at)) {
		m.Erased = true
		im.Erased++
	}
	if m.Erased {
		if m.Payload, m.Headers = []byte{}, nil; m.HasStream() {
			im.newlyErased[m.Stream] = m.Version
		}
	}
	awaited := m.Type == outbox.TombstoneType && !m.HasStream() && im.mustHear[m.Stream.Tenant]
	m.Imported, im.events[m.ID] = !im.config.Relay && !awaited, m
	im.add(*m)
	im.Events++
	return nil
}

func (im *importer) leaveOut(erased bool) {
	if erased {
		im.Erased++
	} else {
		im.Present++
	}
}

// differsFrom names a field in which the line's event is not the known one.
func (l *line) differsFrom(known *outbox.Message) string {
	switch m := &l.m; {
	case m.Stream != known.Stream || m.Version != known.Version:
		return "stream or version"
	case m.Type != known.Type:
		return "type"
	case m.Erased || known.Erased:
		return ""
	case !bytes.Equal(m.Payload, known.Payload):
		return "payload"
	case !maps.Equal(m.Headers, known.Headers):
		return "set of headers"
	case l.timed && !m.OccurredAt.Equal(known.OccurredAt):
		return "time"
	case m.Topic != known.Topic || m.Key != known.Key || m.ContentType != known.ContentType || m.Baseline != known.Baseline:
		return "topic, key, content type or baseline mark"
	}
	return ""
}

func (im *importer) takeSnapshot(l *line, h *head) error {
	m := &l.m
	if m.Version > h.version {
		return fmt.Errorf("the snapshot of version %d comes before that event: stream %q is at version %d", m.Version, m.Stream, h.version)
	}
	needless := slices.ContainsFunc(im.snapshotsOf[m.Stream], func(s snapshot.Snapshot) bool {
		metadata, _ := snapshot.Parse(s.Metadata)
		return s.Type == m.Type && (metadata.Complete() && metadata.Version > m.Version ||
			bytes.Equal(s.Metadata, l.Metadata) && bytes.Equal(s.Payload, m.Payload))
	})
	// A writer that did not know of an erasure has folded the erased events into later snapshots too.
	if erased := m.Version <= h.erased || im.erasedInFile[m.Stream] < h.erased; erased || needless {
		im.leaveOut(erased)
		return nil
	}
	s := snapshot.Snapshot{Stream: m.Stream, Type: m.Type, StoredAt: m.OccurredAt, Metadata: l.Metadata, Payload: m.Payload}
	im.snapshotsOf[m.Stream] = append(im.snapshotsOf[m.Stream], s)
	im.addSnapshot(s)
	im.Snapshots++
	return nil
}

func (im *importer) takePruned(l *line, h *head) error {
	im.erasedInFile[l.m.Stream] = max(im.erasedInFile[l.m.Stream], l.ErasedTo)
	switch pruned := l.m.Version; {
	case h.version == 0:
		h.version, h.oldest, h.erased = pruned, pruned+1, min(l.ErasedTo, pruned)
		if _, erased := im.tenantErasedAt[l.m.Stream.Tenant]; erased {
			h.erased = pruned
		}
	case h.version < pruned:
		return fmt.Errorf("stream %q is at version %d, and the file has nothing before version %d", l.m.Stream, h.version, pruned+1)
	}
	return nil
}
