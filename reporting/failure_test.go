package reporting_test

import (
	"bytes"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/reporting"
)

// refuse makes the database refuse each row of a table that meets a condition on NEW.
func (r *rig) refuse(table, condition string) (mend func()) {
	if r.reporting.Dialect() == outbox.SQLite {
		r.exec(`CREATE TRIGGER refuse BEFORE INSERT ON ` + table + ` WHEN ` + condition + ` BEGIN SELECT RAISE(ABORT, 'refused by a trigger'); END`)
		return func() { r.exec(`DROP TRIGGER refuse`) }
	}
	r.exec(`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused by a trigger'; END $$;
		CREATE TRIGGER refuse BEFORE INSERT ON ` + table + ` FOR EACH ROW WHEN (` + condition + `) EXECUTE FUNCTION refuse()`)
	return func() { r.exec(`DROP FUNCTION refuse CASCADE`) }
}

// requireOutage offers a batch more often than any message may fail.
func (r *rig) requireOutage(sink outbox.Sink, batch []outbox.Message) {
	r.t.Helper()
	for range 12 {
		errs := sink.Publish(r.t.Context(), batch)
		require.Len(r.t, errs, len(batch))
		for _, err := range errs {
			require.ErrorAs(r.t, err, new(*outbox.UnavailableError))
		}
	}
	require.Empty(r.t, r.held())
}

// The days are read after the summaries have been written.
func TestAReadOutageChargesNoMessage(t *testing.T) {
	for _, table := range []string{"ticket_summaries", "ticket_days"} {
		t.Run(table, func(t *testing.T) {
			eachRig(t, func(t *testing.T, r *rig) {
				m := r.ticket("acme", "assign start resolve close")
				r.deliver(m[0])
				r.exec(`ALTER TABLE ` + table + ` RENAME TO away`)
				r.requireOutage(r, m[1:])
				r.exec(`ALTER TABLE away RENAME TO ` + table)
				r.requireSettled(m[0])

				contracttest.Deliver(t, r, m[1:]...)
				r.requireSettled(last(m))
			})
		})
	}
}

func TestAWriteOutageChargesNoMessage(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m := r.ticket("acme", "assign start resolve close")
		r.deliver(m[:4]...)
		store := testdb.Open(t, r.url)
		store.DB().SetMaxOpenConns(1) // so that the settings below hold
		reports, err := reporting.New(store, r.config())
		require.NoError(t, err)
		set := func(statement string) {
			_, err := store.DB().Exec(statement)
			require.NoError(t, err)
		}

		if store.Dialect() == outbox.SQLite {
			set(`PRAGMA query_only = true`)
			r.requireOutage(reports, m[4:])
			set(`PRAGMA query_only = false`)
		} else {
			set(`SET lock_timeout = '5ms'`)
			locker, err := r.reporting.DB().BeginTx(t.Context(), nil)
			require.NoError(t, err)
			defer locker.Rollback()
			_, err = locker.Exec(`LOCK ticket_days IN SHARE MODE`)
			require.NoError(t, err)
			r.requireOutage(reports, m[4:])
			require.NoError(t, locker.Rollback())
		}
		r.requireSettled(m[3])
		contracttest.Deliver(t, reports, m[4])
		r.requireSettled(last(m))
	})
}

func TestARefusedWriteIsRetriedUntilItPasses(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		r.Reports = r.process(func(c *consumer.Config) { c.MaxAttempts = 1 << 20 })
		m := r.ticket("acme", "assign")
		mend := r.refuse("ticket_days", "true")
		r.deliver(m...)
		r.run(r.Reports)
		testdb.WaitFor(t, "three attempts", func() bool { return r.heldWhere(admin.Filter{IDs: []string{m[0].ID}})[0].Attempts >= 3 })
		require.Equal(t, []string{"1.1 retry", "1.2 behind"}, r.held())
		r.requireReport() // the summary was written first, and went with the refusal

		mend()
		r.await(last(m))
		r.requireSettled(last(m))
	})
}

func TestExhaustedRetriesMakeADeadLetterThatCanBeFixedAndRetried(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		threeAttempts := func(c *consumer.Config) { c.MaxAttempts = 3 }
		m, other := r.ticket("acme", "assign reassign start"), r.ticket("acme", wholeLife)
		mend := r.refuse("ticket_summaries", "NEW.assignee = 'agent-2'")
		contracttest.Deliver(t, r.process(threeAttempts), slices.Concat(m, other)...)
		r.requireReport(m[1], last(other))

		r.run(r.process(threeAttempts))
		testdb.WaitFor(t, "a dead letter", func() bool { return slices.Equal(r.held(), []string{"1.3 dead", "1.4 behind"}) })
		dead, err := r.admin.Show(t.Context(), admin.ConsumerOwner("reporting"), m[2].ID)
		require.NoError(t, err)
		require.Equal(t, 3, dead[0].Attempts)
		require.Contains(t, dead[0].Error, "refused by a trigger")
		require.Equal(t, m[2].Payload, dead[0].Message.Payload)

		mend()
		r.deliver(m...) // the broker's repeat is no retry
		r.requireReport(m[1], last(other))

		retried, err := r.admin.Retry(t.Context(), admin.Filter{Dead: true}, 0)
		require.NoError(t, err)
		require.EqualValues(t, 1, retried)
		r.await(last(m))
		r.requireSettled(last(m), last(other))
	})
}

// Each damage is done to the captured bytes of a different ticket's Opened.
func TestAMalformedPayloadIsADeadLetterAtOnce(t *testing.T) {
	damages := []struct{ pattern, replacement, cause string }{
		{`.*`, ``, "JSON"},
		{`.{9}$`, ``, "JSON"},
		{`}$`, `}}`, "JSON"},
		{`.+`, `[$0]`, "an array"},
		{`.+`, `null`, "null"},
		{`"subject"`, `"title"`, "subject"},
		{`"subject"`, `"Subject"`, "subject"},
		{`"subject":"[^"]*"`, `"subject":null`, "subject"},
		{`"ticket_id":"(\d+)"`, `"ticket_id":$1`, "ticket_id"},
		{`"ticket_id":"\d+"`, `"ticket_id":"0"`, "placeholder"},
		{`"priority":"\w+"`, `"priority":"soon"`, "priority"},
		{`"at":"([\d-]+)T`, `"at":"$1 `, `"at"`},
	}
	eachRig(t, func(t *testing.T, r *rig) {
		var batch []outbox.Message
		var wantHeld []string
		for _, damage := range damages {
			m := r.ticket("acme", "assign")
			m[0].Payload = regexp.MustCompile(damage.pattern).ReplaceAll(m[0].Payload, []byte(damage.replacement))
			batch, wantHeld = append(batch, m...), append(wantHeld, m[0].Stream.ID+".1 dead", m[0].Stream.ID+".2 behind")
		}
		sound := r.ticket("acme", "assign")
		sound[0].Payload = bytes.Replace(sound[0].Payload, []byte("{"), []byte(`{"a_new_field":[1],`), 1)
		contracttest.Deliver(t, r, slices.Concat(sound[:1], batch, sound[1:])...)

		r.requireReport(last(sound))
		require.ElementsMatch(t, wantHeld, r.held())
		for i, damage := range damages {
			dead, err := r.admin.Show(t.Context(), admin.ConsumerOwner("reporting"), batch[2*i].ID)
			require.NoError(t, err)
			require.Contains(t, dead[0].Error, damage.cause, damage)
			require.Equal(t, 1, dead[0].Attempts)
			require.Equal(t, string(batch[2*i].Payload), string(dead[0].Message.Payload))
		}
	})
}

func TestDiscardingADeadLetterLetsItsTicketMoveOn(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m := r.ticket("acme", "assign reassign start")
		m[1].Payload = m[1].Payload[1:]
		r.deliver(m...)
		r.requireReport(m[0])

		_, err := r.admin.Discard(t.Context(), admin.Filter{Dead: true}, "the next assignment replaces it")
		require.NoError(t, err)
		require.NoError(t, r.Drain(t.Context()))
		r.requireSettled(last(m))
	})
}
