package reporting_test

import (
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/reporting"
)

// eachZonedRig puts PostgreSQL at UTC+7. TestMain has put the process at UTC-8.
func eachZonedRig(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Parallel()
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		test(t, newRig(t, func() string {
			url := newURL()
			if store := testdb.Open(t, url); store.Dialect() == outbox.Postgres {
				var name, offset string
				require.NoError(t, store.DB().QueryRow(`SELECT current_database()`).Scan(&name))
				_, err := store.DB().Exec(`ALTER DATABASE ` + name + ` SET timezone = 'Asia/Bangkok'`)
				require.NoError(t, err)
				require.NoError(t, testdb.Open(t, url).DB().QueryRow(`SELECT to_char(now(), 'OF')`).Scan(&offset))
				require.Equal(t, "+07", offset)
			}
			return url
		}))
	})
}

func TestZonesAndNanosecondsChangeNoRow(t *testing.T) {
	eachZonedRig(t, func(t *testing.T, r *rig) {
		// The ticket is opened and closed in the last nanosecond of a day in UTC, which
		// rounding would carry into the next. The other is on different dates in each zone.
		r.now, r.step = time.Date(2026, 3, 1, 23, 59, 59, 999_999_999, time.UTC).Local(), 0
		edge := r.ticket("acme", "assign start resolve close")
		r.step = 3*time.Hour + 1
		other := r.ticket("acme", wholeLife)
		state, err := r.tickets.Get(t.Context(), "acme", 1)
		require.NoError(t, err)
		require.Equal(t, r.states[last(edge).ID], state)

		// Another producer might keep the nanoseconds, and write its own zone.
		for _, m := range append(edge, other...) {
			m.Payload = regexp.MustCompile(`\d{4}-[^"]+Z`).ReplaceAllFunc(m.Payload, func(text []byte) []byte {
				at, err := time.Parse(time.RFC3339, string(text))
				require.NoError(t, err)
				return at.Add(999).Local().AppendFormat(nil, time.RFC3339Nano)
			})
			require.Contains(t, string(m.Payload), "999-08:00")
			r.deliver(m)
		}
		r.requireSettled(last(edge), last(other))
		days, err := r.Days(t.Context(), "acme", "2026-03-01", "2026-03-01")
		require.NoError(t, err)
		require.Equal(t, []reporting.Day{{Tenant: "acme", Date: "2026-03-01", Opened: 1, Closed: 1}}, days)

		rebuilt, err := r.process(func(c *consumer.Config) { c.Archive = r.store }).Rebuild(t.Context(), consumer.RebuildOptions{})
		require.NoError(t, err)
		require.Zero(t, rebuilt.Differences())
		r.requireSettled(last(edge), last(other))
	})
}

func TestZonesDoNotMoveARetry(t *testing.T) {
	eachZonedRig(t, func(t *testing.T, r *rig) {
		slow, quick := r.ticket("acme", ""), r.ticket("acme", "")
		mend := r.refuse("ticket_summaries", "true")
		before := time.Now()
		r.Reports = r.process(func(c *consumer.Config) { c.MinBackoff, c.MaxBackoff = time.Hour, time.Hour })
		r.deliver(slow...)
		r.Reports = r.process(nil)
		r.deliver(quick...)
		mend()

		r.run(r.Reports)
		r.await(quick[0])
		r.requireReport(quick[0])
		require.WithinRange(t, r.heldWhere(admin.Filter{})[0].NextTry, before.Add(20*time.Minute), time.Now().Add(2*time.Hour))
	})
}
