package admin_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func outcomes(trace admin.Trace) (lines []string) {
	for _, m := range trace.Messages {
		var parts []string
		for _, d := range m.Deliveries {
			parts = append(parts, strings.Join(strings.Fields(fmt.Sprint(d.Owner, " ", d.Outcome, " ", d.Reason, " ", d.Detail)), " "))
		}
		lines = append(lines, m.ID+": "+strings.Join(parts, ", "))
	}
	return lines
}

func TestTraceFollowsAStreamAcrossDatabases(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		testdb.Append(t, w.log, order("a/b"), event("v1", ""), event("v2", "bad"), event("v3", ""))
		w.deliver()
		testdb.Append(t, w.log, order("a/b"), event("v4", ""))
		want := []string{
			"v1: route:main sent, consumer:billing applied",
			"v2: route:main sent, consumer:billing dead dead order a/b: bad",
			"v3: route:main sent, consumer:billing held behind",
			"v4: route:main pending it is stopped, consumer:billing pending it is stopped",
		}
		trace := must(w.TraceStream(t.Context(), order("a/b"), 0, 0))
		assert.Equal(t, want, outcomes(trace))
		assert.False(t, trace.Earlier)
		assert.NotZero(t, trace.Messages[0].StoredAt)
		assert.NotZero(t, trace.Messages[0].Deliveries[1].At)

		page := must(w.TraceStream(t.Context(), order("a/b"), 4, 2))
		assert.Equal(t, want[1:3], outcomes(page))
		assert.True(t, page.Earlier)

		books := must(w.In("books"))
		assert.Equal(t, []string{"v1: consumer:billing applied"}, outcomes(must(books.TraceMessage(t.Context(), "v1"))))
		assert.Len(t, must(books.TraceStream(t.Context(), order("a/b"), 0, 0)).Messages, 2)

		exec(t, w.home, `DELETE FROM postrider.inbox`)
		assert.Equal(t, want[:1], outcomes(must(w.TraceMessage(t.Context(), "v1"))), "the gate remembers")
	})
}

func TestTraceShowsTheEndOfALongStreamThatIsOnlyHeld(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		exec(t, w.home, `WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10050)
			INSERT INTO postrider.held (owner, lane, version, id, type, reason, error, attempts, held_at, envelope, payload)
			SELECT 'consumer:billing', 'acme/order/1', i, 'v' || i, 'order.changed', 'behind', '', 0, 1, '{}', $1 FROM n`, []byte{})
		for before, want := range map[int64]string{0: "v10050", 50: "v49"} {
			trace := must(w.TraceStream(t.Context(), order("1"), before, 1))
			assert.Equal(t, []string{want + ": consumer:billing held behind"}, outcomes(trace))
			assert.True(t, trace.Earlier)
		}
	})
}

func TestTraceSaysWhoWillNeverGetAMessage(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		testdb.Append(t, w.log, order("1"), outbox.Raw{ID: "a", Type: "order.archived"})
		require.NoError(t, w.drain(relay.Route{Name: "users", Sink: accept, Streams: outbox.Selection{StreamTypes: []string{"user"}}}))
		assert.Equal(t, []string{"a: route:users excluded it does not select this stream, consumer:billing excluded it does not know this type"},
			outcomes(must(w.TraceMessage(t.Context(), "a"))))
	})
}

func TestMessageHasTheExactBytes(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		raw := event("a", "\x00\xff")
		raw.Headers, raw.Key = map[string]string{"Origin": "<b>"}, "k"
		testdb.Append(t, w.log, order("1"), raw, event("b", ""))
		w.deliver()
		want := testdb.ReadAll(t, w.log)[0]
		assert.Equal(t, want, must(w.Message(t.Context(), "a")))
		assert.Equal(t, want, must(must(w.In("books")).Message(t.Context(), "a")))
		assert.Equal(t, "b", must(w.Recent(t.Context(), 0, 1))[0].ID)
		assert.Equal(t, "a", must(w.Recent(t.Context(), 2, 0))[0].ID)
	})
}

func TestTailFollowsTheLogThroughAFilter(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		testdb.Append(t, w.log, order("1"), event("before", ""), event("from", ""))
		seen := make(chan string, 10)
		testdb.Background(t, func(ctx context.Context) error {
			return w.Tail(ctx, admin.TailFilter{From: 2, Stream: "acme/order/1", Types: []string{"order.changed"}}, func(batch []outbox.Message) error {
				for _, m := range batch {
					seen <- m.ID
				}
				return nil
			})
		})
		assert.Equal(t, "from", <-seen)
		testdb.Append(t, w.log, order("2"), event("other stream", ""))
		testdb.Append(t, w.log, order("1"), outbox.Raw{Type: "order.archived"}, event("live", ""))
		assert.Equal(t, "live", <-seen)
	})
}
