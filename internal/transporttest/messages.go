package transporttest

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

// noise returns bytes that do not compress.
func noise(size int) []byte {
	payload := make([]byte, size)
	_, _ = rand.Read(payload)
	return payload
}

func keepsBytesAndEnvelope(t *testing.T, tr Transport) {
	f := tr.fixture(t)
	want := map[string]outbox.Message{}
	for name, change := range map[string]func(m *outbox.Message){
		"plain": func(m *outbox.Message) { m.Headers = map[string]string{"traceparent": "00-ab-cd-01"} },
		"binary": func(m *outbox.Message) {
			m.ContentType, m.Payload = "application/x-protobuf", []byte("\x00\xff\r\n\r\n\x80")
		},
		"large":  func(m *outbox.Message) { m.ContentType, m.Payload = "application/octet-stream", noise(512<<10) },
		"empty":  func(m *outbox.Message) { m.Payload = nil },
		"status": func(m *outbox.Message) { m.Payload, m.Headers = nil, map[string]string{"Status": "404"} },
		"stream": func(m *outbox.Message) { m.Stream.Tenant, m.Stream.ID = "a/b %41", " naïve \"*.>\"\r\n+%" },
		"id":     func(m *outbox.Message) { m.ID, m.Type = " id/é %20\n", "a type\twith 100%" },
		"loose":  func(m *outbox.Message) { m.Stream, m.Version = outbox.Stream{Tenant: "acme"}, 0 },
		"key":    func(m *outbox.Message) { m.Key = "customer 7/ü" },
		"topic":  func(m *outbox.Message) { m.Stream.Type = "another type" },
		"flags":  func(m *outbox.Message) { m.Baseline, m.Erased, m.Version, m.Position = true, true, 1<<62, 1<<62+1 },
		"nested": func(m *outbox.Message) {
			m.ContentType, m.Payload = "application/cloudevents+json", []byte(`{"specversion":"1.0","id":"x","source":"y","type":"z"}`)
		},
		"headers": func(m *outbox.Message) {
			m.Headers = map[string]string{
				"MiXed": "a", "mixed": "b", "with space:": "c", "naïve": "é%41", "empty": "", "padded": " d\t", "lines": "e\r\nInjected: f",
				"nul": "\x00", "ce_id": "g", "ce-type": "h", "cloudEvents_source": "i", "Content-Type": "j", "_watermill_message_uuid": "k",
				"Nats-Msg-Id": "l", "Nats-Expected-Stream": "m", "CC": "n", "BCC": "o", "x-death": "p", "x-delivery-count": "q",
				"Host": "r", "Content-Length": "1",
			}
		},
	} {
		m := f.Message(name, 1)
		change(&m)
		want[m.ID] = m
	}
	inbox := f.Receive()
	Send(t, f.Sink(), slices.Collect(maps.Values(want))...)
	for _, got := range inbox.Wait(t, len(want)) {
		if len(got.Payload) == 0 {
			got.Payload = nil
		}
		assert.Equal(t, want[got.ID], got)
	}
}

func passesOnUnreadableEnvelopes(t *testing.T, tr Transport) {
	f := tr.fixture(t)
	noVersion, noType, good := f.Message("a", 0), f.Message("b", 1), f.Message("c", 1)
	noType.Type = ""
	noVersion.Headers = map[string]string{"origin": "legacy"}
	inbox := f.Receive()
	Send(t, f.Sink(), noVersion, noType, good)
	got := map[string]outbox.Message{}
	for _, m := range inbox.Wait(t, 3) {
		got[m.ID] = m
	}
	assert.Contains(t, got[noVersion.ID].Defect, "version")
	assert.Equal(t, "legacy", got[noVersion.ID].Headers["origin"])
	assert.Equal(t, noVersion.Payload, got[noVersion.ID].Payload)
	assert.Contains(t, got[noType.ID].Defect, "type")
	assert.Equal(t, good, got[good.ID])
}

func offersAgainWhatWasRefused(t *testing.T, tr Transport) {
	f, inbox := tr.fixture(t), &Inbox{}
	batch := f.Messages("s", 10)
	refusals := make(chan error, 3)
	refusals <- outbox.Unavailable(errors.New("the database is away"), 0)
	refusals <- errors.New("try again")
	refusals <- outbox.Permanent(errors.New("a source has nowhere to hold this"))
	close(refusals)
	f.Subscribe("main", outbox.SinkFunc(func(ctx context.Context, offered []outbox.Message) []error {
		results := make([]error, len(offered))
		for i, m := range offered {
			if m.ID == batch[4].ID {
				results[i] = <-refusals
			}
			if results[i] == nil {
				inbox.Publish(ctx, offered[i:i+1])
			}
		}
		return results
	}))
	Send(t, f.Sink(), batch...)
	assert.ElementsMatch(t, batch, inbox.Wait(t, len(batch)))
	assert.Empty(t, refusals)
}

func redeliversToTheNextMember(t *testing.T, tr Transport) {
	f, first, next := tr.fixture(t), &Inbox{}, &Inbox{}
	sink, accepted, refused := f.Sink(), f.Messages("accepted", 5), f.Messages("refused", 5)
	var refusing, offered atomic.Bool
	stop := f.Subscribe("main", outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		if !refusing.Load() {
			return first.Publish(ctx, batch)
		}
		offered.Store(true)
		return outbox.FailAll(len(batch), outbox.Unavailable(errors.New("the database is away"), 0))
	}))
	Send(t, sink, accepted...)
	first.Wait(t, len(accepted))
	refusing.Store(true)
	Send(t, sink, refused...)
	testdb.WaitFor(t, "an offer", offered.Load)
	stop()

	f.Subscribe("main", next)
	assert.ElementsMatch(t, refused, next.Wait(t, len(refused)), "only what was refused comes again")
}

func startsANewGroupAtTheOldest(t *testing.T, tr Transport) {
	f, late := tr.fixture(t), &Inbox{}
	batch := f.Messages("s", 20)
	Send(t, f.Sink(), batch...)
	assert.ElementsMatch(t, batch, f.Receive().Wait(t, len(batch)))
	f.Subscribe("late", late)
	assert.ElementsMatch(t, batch, late.Wait(t, len(batch)))
}

func batchesABacklog(t *testing.T, tr Transport) {
	f, inbox := tr.fixture(t), &Inbox{}
	sink, small, large := f.Sink(), f.Messages("small", 3000), f.Messages("large", 48)
	for i := range large {
		large[i].Payload = make([]byte, 512<<10)
	}
	stop := f.Subscribe("main", inbox)
	Send(t, sink, f.Message("first", 1))
	inbox.Wait(t, 1)
	stop()
	Send(t, sink, small...)
	Send(t, sink, large...)

	var mostMessages, mostBytes int
	stop = f.Subscribe("main", outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		bytes := 0
		for _, m := range batch {
			bytes += len(m.Payload)
		}
		mostMessages, mostBytes = max(mostMessages, len(batch)), max(mostBytes, bytes)
		time.Sleep(20 * time.Millisecond) // a database's commit, during which the next batch builds up
		return inbox.Publish(ctx, batch)
	}))
	inbox.Wait(t, 1+len(small)+len(large))
	stop()
	assert.Greater(t, mostMessages, 50)
	assert.LessOrEqual(t, mostMessages, 2000)
	assert.LessOrEqual(t, mostBytes, 9<<20)
}

func sharesWorkInAGroup(t *testing.T, tr Transport) {
	f, all, members := tr.fixture(t), &Inbox{}, []*Inbox{{}, {}}
	for _, member := range members {
		f.Subscribe("main", outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
			member.Publish(ctx, batch)
			return all.Publish(ctx, batch)
		}))
	}
	sink, sent := f.Sink(), 0
	testdb.WaitFor(t, "both members to get work", func() bool {
		Send(t, sink, f.Messages(strconv.Itoa(sent)+"-", 20)...)
		sent += 20
		all.Wait(t, sent)
		return members[0].Len() > 0 && members[1].Len() > 0
	})
	before := members[0].Len() + members[1].Len()
	Send(t, sink, f.Messages("last", 20)...)
	all.Wait(t, sent+20)
	assert.Less(t, members[0].Len()+members[1].Len()-before, 40, "each member got every message")
}

func countsNothingUnconfirmed(t *testing.T, tr Transport) {
	f, proxy := tr.proxied(t)
	inbox, sink, batch := &Inbox{}, f.Sink(), f.Messages("s", 5)
	stop := f.Subscribe("main", inbox)
	Send(t, sink, f.Message("first", 1))
	inbox.Wait(t, 1)
	if !tr.SinkOnly {
		stop() // so that the next reply is to the sink
	}

	proxy.DropReplies()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	results := make(chan []error, 1)
	go func() { results <- sink.Publish(ctx, batch) }()
	testdb.WaitFor(t, "a reply to be lost", func() bool { return proxy.Dropped() > 0 })
	proxy.Cut()
	defer time.AfterFunc(time.Second, cancel).Stop() // a sink may try to reconnect until then
	RequireOutage(t, len(batch), <-results)

	proxy.Heal()
	if !tr.SinkOnly {
		f.Subscribe("main", inbox)
	}
	Send(t, sink, batch...)
	require.Subset(t, inbox.Wait(t, 1+len(batch)), batch)
}
