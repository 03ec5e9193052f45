package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"
	"uuid"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A workload is events dealt out to streams in turn.
type workload struct{ events, streams, bytes int }

func (l *lab) usual(events int) workload {
	return workload{events: l.size(events), streams: l.size(20_000), bytes: 256}
}

// noted is the one event type. Its numbers stand at fixed places in the payload,
// so that checking them costs either side next to nothing.
type noted struct {
	Stream  int    `json:"stream"`
	Version int64  `json:"version"`
	Text    string `json:"text"`
}

func (noted) EventType() string { return "note.noted.v1" }

const streamType = "note"

func streamOf(n int) outbox.Stream {
	return outbox.Stream{Tenant: "acme", Type: streamType, ID: strconv.Itoa(n + 1)}
}

// payload is random text, which no database can compress away.
func payload(stream, version, size int) []byte {
	out := fmt.Appendf(make([]byte, 0, size), `{"stream":%9d,"version":%9d,"text":"`, stream, version)
	for len(out) < size-2 {
		out = append(out, 'a'+byte(rand.Uint32()%26))
	}
	return append(out, `"}`...)
}

func numbersOf(payload []byte) (stream, version int) {
	read := func(digits []byte) (n int) {
		for _, digit := range digits {
			n = 10*n + int(digit&15) // a space counts as 0
		}
		return n
	}
	return read(payload[10:19]), read(payload[30:39])
}

// chunks calls each with the workload's messages, a few megabytes at a time.
func (w workload) chunks(each func([]outbox.Message)) {
	size := min(5000, 1+(4<<20)/w.bytes)
	for first := 0; first < w.events; first += size {
		var chunk []outbox.Message
		for i := first; i < min(first+size, w.events); i++ {
			stream, version := i%w.streams, 1+i/w.streams
			chunk = append(chunk, outbox.Message{ID: uuid.NewV7().String(), Stream: streamOf(stream), Version: int64(version),
				Type: noted{}.EventType(), Topic: streamType, ContentType: outbox.ContentTypeJSON, OccurredAt: time.Now(),
				Position: int64(i + 1), Payload: payload(stream, version, w.bytes)})
		}
		each(chunk)
	}
}

func (w workload) messages() (all []outbox.Message) {
	w.chunks(func(chunk []outbox.Message) { all = append(all, chunk...) })
	return all
}

// backlog returns a store with the rows that appending the workload would leave,
// which would take longer than the benchmarks do.
func (l *lab) backlog(dialect outbox.Dialect, w workload) *outbox.Store {
	store := l.newStore(dialect)
	w.chunks(func(chunk []outbox.Message) {
		set := sqldb.NewSet("position bigint", "version bigint", "id text", "stream_id text", "payload bytea")
		for _, m := range chunk {
			set.Add(m.Position, m.Version, m.ID, m.Stream.ID, m.Payload)
		}
		l.exec(store, `INSERT INTO postrider.messages (position, version, id, stream_id, payload, occurred_at, stored_at, flags, tenant,
			stream_type, type, topic, key, content_type, headers) SELECT s.*, {now}, {now}, 0, 'acme', $1, $2, '', '', '', '' FROM {set}`,
			streamType, noted{}.EventType(), set)
	})
	l.exec(store, `INSERT INTO postrider.streams (tenant, stream_type, stream_id, version, updated_at)
		SELECT tenant, stream_type, stream_id, max(version), {now} FROM postrider.messages WHERE version > 0 GROUP BY 1, 2, 3`)
	if dialect == outbox.Postgres {
		l.exec(store, `SELECT setval('postrider.positions', max(position)) FROM postrider.messages`)
	}
	l.settle(store)
	return store
}

// A checker is a sink that wants each stream's versions once each, in order.
type checker struct {
	mu       sync.Mutex
	versions []int
	count    int
	fault    error
	// ordered makes it promise to accept only a prefix of each stream.
	ordered bool
	// arrived, if set, is told of each message.
	arrived func(stream int)
}

func (c *checker) KeepsOrder() bool { return c.ordered }

func (c *checker) Publish(_ context.Context, batch []outbox.Message) []error {
	for i := range batch {
		c.see(batch[i].Payload)
	}
	return nil
}

func (c *checker) see(payload []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	stream, version := numbersOf(payload)
	if stream >= len(c.versions) {
		c.versions = slices.Grow(c.versions, stream+1-len(c.versions))[:stream+1]
	}
	if version != c.versions[stream]+1 && c.fault == nil {
		c.fault = fmt.Errorf("stream %d went from version %d to %d", stream, c.versions[stream], version)
	}
	c.versions[stream] = version
	if c.count++; c.arrived != nil {
		c.arrived(stream)
	}
}

// seen counts the messages so far, and fails if any was out of turn.
func (c *checker) seen() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	must(c.fault)
	return c.count
}
