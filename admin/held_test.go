package admin_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

// poison leaves dead letters d1 and d2 of one cause, d3 of another, and b3 behind that.
func (w *world) poison() {
	testdb.Append(w.t, w.log, order("1"), event("d1", "100% over the limit"))
	testdb.Append(w.t, w.log, order("2"), event("d2", "250% over the limit"))
	testdb.Append(w.t, w.log, order("3"), event("d3", "unreadable \x00\xff"), event("b3", ""))
	w.deliver()
}

func TestFindingHeldMessages(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.poison()
		causes := must(w.Causes(t.Context(), admin.Filter{}, 0))
		require.Len(t, causes, 3)
		assert.Equal(t, "dead 2, dead 1, behind 1", fmt.Sprintf("%s %d, %s %d, %s %d",
			causes[0].Reason, causes[0].Count, causes[1].Reason, causes[1].Count, causes[2].Reason, causes[2].Count))
		assert.Equal(t, causes[:2], must(w.Causes(t.Context(), admin.Filter{}, 2)))
		for _, c := range []struct {
			filter admin.Filter
			want   []string
		}{
			{admin.Filter{Owner: billing, Type: "order.changed"}, []string{"d1", "d2", "d3", "b3"}},
			{admin.Filter{Dead: true}, []string{"d1", "d2", "d3"}},
			{admin.Filter{Reason: admin.ReasonBehind}, []string{"b3"}},
			{admin.Filter{Stream: "acme/order/3"}, []string{"d3", "b3"}},
			{admin.Filter{IDs: []string{"d2", "b3"}}, []string{"d2", "b3"}},
			{admin.Filter{Error: "100%"}, []string{"d1"}},
			{admin.Filter{Error: "1%"}, nil},
			{admin.Filter{Cause: causes[0].ID}, []string{"d1", "d2"}},
			{admin.Filter{Cause: "unknown"}, nil},
			{admin.Filter{Owner: admin.RouteOwner("main")}, nil},
		} {
			ids, total := w.heldIDs(c.filter, admin.Page{})
			assert.ElementsMatch(t, c.want, ids, c.filter)
			assert.Len(t, c.want, total)
		}
		assert.Equal(t, testdb.ReadAll(t, w.log)[2], *must(w.Show(t.Context(), billing, "d3"))[0].Message)

		c := w.status().Consumers[0]
		assert.Equal(t, [2]int64{4, 3}, [2]int64{c.Held, c.Dead})
		assert.Contains(t, w.status().Problems(time.Hour), admin.Problem{Kind: admin.HeldProblem, Text: "consumer:billing has dead letters: 3"})
	})
}

func TestAnErasedCopyKeepsItsIdentity(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.poison()
		tombstone := &outbox.Message{Stream: order("3"), Version: 2, Erased: true}
		require.NoError(t, sqldb.Of(w.home).Update(t.Context(), func(tx *sqldb.Tx) error {
			return held.Consumer("billing").Erase(tx, []*outbox.Message{tombstone})
		}))
		m := must(w.Show(t.Context(), billing, "d3"))[0].Message
		assert.Equal(t, []any{"d3", int64(1), "order.changed", true, 0}, []any{m.ID, m.Version, m.Type, m.Erased, len(m.Payload)})
	})
}

func TestPagesRunAcrossDatabasesAndRoutesRetryToo(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.poison()
		picky := relay.Route{Name: "picky", Sink: outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
			if w.fixed.Load() {
				return nil
			}
			return outbox.FailAll(len(batch), outbox.Permanent(errors.New("too large")))
		})}
		require.ErrorIs(t, w.drain(picky), relay.ErrHeld)
		all, _ := w.heldIDs(admin.Filter{}, admin.Page{})
		require.Len(t, all, 8)
		for offset := range 10 {
			ids, total := w.heldIDs(admin.Filter{}, admin.Page{Offset: offset, Limit: 3})
			assert.Equal(t, fmt.Sprint(all[min(offset, 8):min(offset+3, 8)]), fmt.Sprint(ids))
			assert.Equal(t, 8, total)
		}
		w.fixed.Store(true)
		assert.EqualValues(t, 3, must(w.Retry(t.Context(), admin.Filter{Owner: admin.RouteOwner("picky")}, 0)))
		assert.NoError(t, w.drain(picky))
	})
}

func TestRetryOneCauseAndDiscardTheOther(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.poison()
		w.fixed.Store(true)
		cause := must(w.Causes(t.Context(), admin.Filter{}, 0))[0].ID
		assert.EqualValues(t, 2, must(w.Retry(t.Context(), admin.Filter{Cause: cause}, 0)))
		w.settle()
		assert.ElementsMatch(t, []string{"d1", "d2"}, w.applied)

		assert.EqualValues(t, 1, must(w.Discard(t.Context(), admin.Filter{Stream: "acme/order/3"}, "test data")), "b3 is healthy")
		assert.Zero(t, must(w.Discard(t.Context(), admin.Filter{IDs: []string{"d3"}}, "again")))
		w.settle()
		assert.ElementsMatch(t, []string{"d1", "d2", "b3"}, w.applied)
		assert.Zero(t, w.status().Consumers[0].Held)
		assert.Equal(t, []string{"ada in books: retry cause=" + cause + " (2) ", "ada in books: discard stream=acme/order/3 dead (1) test data"}, w.actions())
		assert.Equal(t, []string{"d3: route:main sent, consumer:billing discarded test data", "b3: route:main sent, consumer:billing applied"},
			outcomes(must(w.TraceStream(t.Context(), order("3"), 0, 0))))
	})
}

func TestRetryAtALimitedRate(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.poison()
		w.fixed.Store(true)
		assert.EqualValues(t, 3, must(w.Retry(t.Context(), admin.Filter{}, 0.002)))
		w.settle()
		assert.Len(t, w.applied, 1)
		waiting, _, err := w.Held(t.Context(), admin.Filter{Reason: admin.ReasonRetry}, admin.Page{})
		require.NoError(t, err)
		require.Len(t, waiting, 2)
		assert.Equal(t, 500*time.Second, waiting[1].NextTry.Sub(waiting[0].NextTry))
	})
}

func TestSkippingAGap(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		testdb.Append(t, w.log, order("1"), event("v1", ""), event("v2", ""), event("v3", ""), event("v4", ""))
		messages := testdb.ReadAll(t, w.log)
		require.Nil(t, w.consumer.Publish(t.Context(), []outbox.Message{messages[0], messages[3]}))
		exec(t, w.home, `UPDATE postrider.gaps SET noticed_at = {now} - 600000000, next_try = {now} + 600000000`)
		assert.Contains(t, w.status().Problems(time.Minute), admin.Problem{Kind: admin.GapProblem, Text: "consumer:billing has had a gap for more than 1m0s"})

		assert.EqualValues(t, 1, must(w.RetryGaps(t.Context(), admin.GapFilter{Consumer: "billing"})))
		trace := must(w.TraceStream(t.Context(), order("1"), 0, 0))
		require.Len(t, trace.Gaps, 1)
		gap := trace.Gaps[0]
		assert.Equal(t, "books billing acme/order/1 2 3", fmt.Sprint(gap.Database, " ", gap.Consumer, " ", gap.Stream, " ", gap.From, gap.To))
		assert.False(t, gap.NextTry.After(w.status().Logs[1].Now))

		require.NoError(t, w.SkipGap(t.Context(), "billing", "acme/order/1", "lost in a restore"))
		w.settle()
		assert.Equal(t, []string{"v1", "v4"}, w.applied)
		assert.Zero(t, w.status().Consumers[0].Gaps)
		assert.Equal(t, []string{"v2: consumer:billing discarded lost in a restore"}, outcomes(must(w.TraceMessage(t.Context(), "v2"))))
		assert.Equal(t, []string{"ada in books: retry-gaps billing (1) ", "ada in books: skip-gap billing acme/order/1 (1) lost in a restore"}, w.actions())
	})
}

func TestMovingAndRemovingARoute(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		var sent []string
		route := relay.Route{Name: "main", Sink: outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
			for _, m := range batch {
				sent = append(sent, m.ID)
			}
			return nil
		})}
		testdb.Append(t, w.log, order("1"), event("a", ""), event("b", ""))
		require.NoError(t, w.drain(route))
		require.NoError(t, w.Rewind(t.Context(), "main", 1))
		require.NoError(t, w.drain(route))
		testdb.Append(t, w.log, order("1"), event("c", ""), event("d", ""))
		assert.ErrorIs(t, w.Rewind(t.Context(), "main", 3), admin.ErrInvalid)
		require.NoError(t, w.SkipTo(t.Context(), "main", 3, "sent by hand"))
		require.NoError(t, w.drain(route))
		assert.Equal(t, []string{"a", "b", "b", "d"}, sent)

		require.NoError(t, w.RemoveRoute(t.Context(), "main", "retired"))
		assert.Empty(t, w.status().Routes)
		assert.Equal(t, []string{"ada in shop: rewind route:main to 1 (0) ", "ada in shop: skip route:main to 3 (0) sent by hand",
			"ada in shop: remove route:main (0) retired"}, w.actions())
	})
}

func TestANameInTwoDatabasesMustBeChosen(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.deliver()
		require.NoError(t, must(relay.New(w.home, relay.Config{Logger: quiet}, relay.Route{Name: "main", Sink: accept})).Drain(t.Context()))
		assert.ErrorIs(t, w.Pause(t.Context(), admin.RouteOwner("main")), admin.ErrInvalid)
		require.NoError(t, must(w.In("books")).Pause(t.Context(), admin.RouteOwner("main")))
		routes := w.status().Routes
		assert.Equal(t, []admin.State{admin.Stopped, admin.Paused}, []admin.State{routes[0].State, routes[1].State})
	})
}
