package consumer_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// failOn is addText, but fails on one text, after it has changed the row.
func failOn(text string) func(*page, outbox.Message, typed) error {
	return func(p *page, _ outbox.Message, e typed) error {
		if p.Text += e.Text; e.Text == text {
			return fmt.Errorf("cannot take %s", text)
		}
		return nil
	}
}

func TestOneBadMessageLeavesNoTraceAndTheRestCommit(t *testing.T) {
	const secret = "s3cret"
	run := func(statement string, swallow bool) func(context.Context, *consumer.Tx) error {
		return func(ctx context.Context, tx *consumer.Tx) error {
			if _, err := tx.ExecContext(ctx, statement); !swallow {
				return err
			}
			return nil
		}
	}
	cases := []struct {
		name, text, want, says string
		postgresOnly           bool
		fold                   func(*page) error
		handle                 func(context.Context, *consumer.Tx) error
	}{
		{name: "fold error", says: secret, fold: func(*page) error { return errors.New(secret) }},
		{name: "fold panic", says: "panicked: " + secret, fold: func(*page) error { panic(secret) }},
		{name: "permanent", want: "dead/1", says: secret, fold: func(*page) error { return outbox.Permanent(errors.New(secret)) }},
		{name: "unavailable", want: "retry", says: secret, fold: func(*page) error { return outbox.Unavailable(errors.New(secret), 0) }},
		{name: "constraint", says: "constraint", fold: func(p *page) error { p.Text = secret + " is far too long"; return nil }},
		{name: "trigger", says: secret, fold: func(p *page) error { p.Text = secret; return nil }},
		{name: "NUL in a value", says: "column text: text must be UTF-8 with no NUL", fold: func(p *page) error { p.Text = "\x00"; return nil }},
		{name: "invalid UTF-8 in a value", says: "must be UTF-8", fold: func(p *page) error { p.Text = "\xff"; return nil }},
		{name: "unreadable error", says: "a\uFFFDb\uFFFD", handle: func(context.Context, *consumer.Tx) error { return errors.New("a\x00b\xff" + secret) }},
		{name: "handler panic", says: "panicked", handle: func(context.Context, *consumer.Tx) error { panic(secret) }},
		{name: "SQL error", says: secret, handle: run(`SELECT * FROM `+secret, false)},
		{name: "deferred constraint", says: "constraint", handle: run(`INSERT INTO children VALUES ('`+secret+`')`, false)},
		{name: "swallowed SQL error", postgresOnly: true, says: "aborted", handle: run(`SELECT * FROM `+secret, true)},
		{name: "swallowed loss of the connection", postgresOnly: true, want: "retry", handle: run(`SELECT pg_terminate_backend(pg_backend_pid())`, true)},
		{name: "Commit", says: "cannot end the transaction", handle: func(_ context.Context, tx *consumer.Tx) error { return tx.Commit() }},
		{name: "COMMIT", says: "cannot end the transaction", handle: run(" commit;", false)},
		{name: "ROLLBACK", says: "cannot end the transaction", handle: run("ROLLBACK", false)},
		{name: "script", says: "cannot end the transaction", handle: run("DELETE FROM journal;\nCOMMIT;\n", false)},
	}
	onEachDriver(t, func(f *fixture) {
		f.exec(`CREATE TABLE pages (tenant text, id text, text text CHECK (length(text) < 10), PRIMARY KEY (tenant, id))`)
		f.exec(`CREATE TABLE parents (id text PRIMARY KEY)`)
		f.exec(`CREATE TABLE children (parent text REFERENCES parents DEFERRABLE INITIALLY DEFERRED)`)
		f.exec(f.db.Pick(`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE '%', NEW.text USING ERRCODE = 'U0001'; END $$;
			CREATE TRIGGER refuse BEFORE INSERT ON pages FOR EACH ROW WHEN (NEW.text = 's3cret') EXECUTE FUNCTION refuse()`,
			`CREATE TRIGGER refuse BEFORE INSERT ON pages WHEN NEW.text = 's3cret' BEGIN SELECT RAISE(ABORT, 's3cret'); END`))
		for i, test := range cases {
			if test.postgresOnly && !f.db.IsPostgres() {
				continue
			}
			f.Run(test.name, func(t *testing.T) {
				f := newFixture(t, f.store)
				c := f.consumer(consumer.Config{Name: fmt.Sprint("case", i)}, countLetters(),
					pagesTable().Project(func(p *page, m outbox.Message, e typed) error {
						if _ = addText(p, m, e); m.ID == "b2" && test.fold != nil {
							return test.fold(p)
						}
						return nil
					}),
					consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
						if err := writeJournal(ctx, tx, m, e); err != nil || m.ID != "b2" || test.handle == nil {
							return err
						}
						return test.handle(ctx, tx)
					}))
				for _, table := range []string{"pages", "letters", "journal", "postrider.held"} {
					f.exec(`DELETE FROM ` + table)
				}
				bad := msg("b", 2, secret)
				f.publish(c, msg("a", 1, "x"), msg("b", 1, "x"), bad, msg("c", 1, "x"), msg("a", 2, "x"))
				f.publish(c, msg("b", 3, "x"))

				f.is("a=xx, b=x, c=x", f.pages)
				f.is("x=4", f.letters)
				f.is("a1, a2, b1, c1", f.journal)
				if test.want == "" {
					test.want = "retry/1"
				}
				f.is("b2 "+test.want+", b3 behind", f.held)
				require.Contains(f, f.heldError("b2"), test.says)
				require.Equal(f, bad, f.heldMessage("b2"))
				require.Contains(f, f.logs.String(), "id=b2 type=page.typed")
				require.NotContains(f, f.logs.String(), secret)
			})
		}
	})
}

type tagged struct {
	Tags map[string]string `json:"tags"`
}

func (tagged) EventType() string { return "page.tagged" }

func TestARolledBackFoldDoesNotReachAnEarlierEvent(t *testing.T) {
	type row struct {
		Tenant string            `db:"tenant" postrider:"tenant"`
		ID     string            `db:"id" postrider:"stream"`
		Tags   map[string]string `db:"tags"`
	}
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, consumer.StreamTable[row]("tags", "page").Project(func(r *row, _ outbox.Message, e tagged) error {
			if r.Tags == nil {
				r.Tags = e.Tags
				return nil
			}
			maps.Copy(r.Tags, e.Tags)
			return errors.New("too many tags")
		}))
		f.publish(c, at("a", 1, tagged{map[string]string{"good": ""}}), at("a", 2, tagged{map[string]string{"bad": ""}}))
		require.JSONEq(f, `{"good": ""}`, f.rows(`SELECT tags FROM tags`))
	})
}

func TestAHandlerMayLeaveResultsOpenAndUseSavepoints(t *testing.T) {
	onEachDriver(t, func(f *fixture) {
		c := f.consumer(consumer.Config{},
			consumer.Handle(func(ctx context.Context, tx *consumer.Tx, _ outbox.Message, _ typed) error {
				_, err := tx.QueryContext(ctx, `SELECT 1 UNION SELECT 2`) //nolint:rowserrcheck,sqlclosecheck // the mistake under test
				return err
			}),
			consumer.HandleRaw("page.typed", func(ctx context.Context, tx *consumer.Tx, _ outbox.Message) error {
				return tx.QueryRowContext(ctx, `SELECT 1`).Err()
			}),
			consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
				defer func() { _ = tx.Rollback() }()
				for _, statement := range []string{`SAVEPOINT s`, `DELETE FROM journal`, `ROLLBACK TO s`, `SELECT '; commit'`} {
					if _, err := tx.ExecContext(ctx, statement); err != nil {
						return err
					}
				}
				return writeJournal(ctx, tx, m, e)
			}))
		f.publish(c, msg("a", 1, "x"), msg("a", 2, "x"))
		f.is("", f.held)
		f.is("a1, a2", f.journal)
	})
}

func TestBytesThatDoNotBindAreDeadLettersAtOnce(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages())
		with := func(id, payload string) outbox.Message {
			m := msg(id, 1, "")
			m.Payload = []byte(payload)
			return m
		}
		otherType := msg("f", 1, "x")
		otherType.Stream.Type = "book"
		f.publish(c, with("a", `{"text": "s3cret`), with("b", `{"text": 7}`), with("c", `{}`), with("d", ""), with("e", "\xff\x00"),
			otherType, msg("g", 1, "x"))
		f.is("f1 dead/1, a1 dead/1, b1 dead/1, c1 dead/1, d1 dead/1, e1 dead/1", f.held)
		f.is("g=x", f.pages)
		require.Contains(f, f.heldError("c1"), `"text"`)
		require.Equal(f, "\xff\x00", string(f.heldMessage("e1").Payload))
		require.NotContains(f, f.logs.String()+f.heldError("a1"), "s3cret")
	})
}

func TestUnreadableEnvelopesAreDeadLetters(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages())
		noID, placeholder, nul := msg("a", 1, "?"), msg("0", 1, "?"), msg("a\x00", 1, "?")
		noID.ID = ""
		badVersion := wire.Decode("page", maps.All(map[string]string{"ce_source": "postrider", "ce_time": "noon"}), nil)
		require.NotEmpty(f, badVersion.Defect)
		for range 2 {
			f.publish(c, noID, placeholder, nul, badVersion, msg("a", 1, "x"))
		}
		f.is("a=x", f.pages)
		require.Equal(f, "dead, dead, dead, dead", f.rows(`SELECT reason FROM postrider.held`))

		ids := strings.Split(f.rows(`SELECT id FROM postrider.held`), ", ")
		f.retry(ids...)
		f.drain(c)
		require.Equal(f, "dead, dead, dead, dead", f.rows(`SELECT reason FROM postrider.held`))
		f.discard(ids...)
		f.drain(c)
		f.is("", f.held)
	})
}

func TestDeadLettersKeepOrderUntilRetriedOrDiscarded(t *testing.T) {
	onEach(t, func(f *fixture) {
		config := consumer.Config{MaxAttempts: 3}
		broken := func() *consumer.Consumer { return f.consumer(config, pagesTable().Project(failOn("!"))) }
		batch := []outbox.Message{msg("a", 1, "!"), msg("a", 2, "x"), msg("b", 1, "!"), msg("b", 2, "x"), msg("b", 3, "y"), msg("c", 1, "x")}
		for _, state := range []string{"retry/1", "retry/2", "dead/3", "dead/3"} {
			c := broken() // as after a restart
			f.skipTheWait()
			f.publish(c, batch...)
			f.drain(c)
			f.is("a1 "+state+", a2 behind, b1 "+state+", b2 behind, b3 behind", f.held)
		}
		f.is("c=x", f.pages)

		fixed := f.consumer(config, projectPages())
		f.discard("b2") // not before its turn
		f.drain(fixed)
		f.is("c=x", f.pages)
		f.retry("a1")
		f.discard("b1")
		f.drain(fixed)
		f.publish(fixed, batch...)
		f.is("a=!x, b=y, c=x", f.pages)
		f.is("", f.held)
		require.Equal(f, "b1: not needed, b2: not needed", f.rows(`SELECT id || ': ' || reason FROM postrider.discards ORDER BY id`))
	})
}

func TestRetriesAtALimitedRate(t *testing.T) {
	onEach(t, func(f *fixture) {
		batch := []outbox.Message{msg("a", 1, "!"), msg("b", 1, "!"), msg("c", 1, "!")}
		f.publish(f.consumer(consumer.Config{MaxAttempts: 1}, pagesTable().Project(failOn("!"))), batch...)
		f.asOperator([]string{"a1", "b1", "c1"}, func(tx *sqldb.Tx, seqs []int64) (int64, error) {
			return held.RequestRetry(tx, seqs, 0, time.Hour)
		})
		fixed := f.consumer(consumer.Config{}, projectPages())
		for _, want := range []string{"a=!", "a=!, b=!", "a=!, b=!, c=!"} {
			f.publish(fixed, batch...)
			f.drain(fixed)
			f.is(want, f.pages)
			f.exec(`UPDATE postrider.held SET next_try = next_try - $1`, time.Hour.Microseconds())
		}
	})
}

func TestUnavailableIsRetriedWithoutLimitAndNoSoonerThanAsked(t *testing.T) {
	onEach(t, func(f *fixture) {
		calls := 0
		c := f.consumer(consumer.Config{MaxAttempts: 1, MaxBackoff: time.Millisecond},
			consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
				if calls++; calls <= 3 {
					return outbox.Unavailable(errors.New("busy"), time.Hour)
				}
				return writeJournal(ctx, tx, m, e)
			}))
		f.publish(c, msg("a", 1, "x"))
		for tries := 1; tries <= 3; tries++ {
			f.drain(c)
			require.Equal(f, tries, calls)
			f.is("a1 retry", f.held)
			require.Equal(f, "a1", f.rows(`SELECT id FROM postrider.held WHERE next_try > {now} + $1`, (50*time.Minute).Microseconds()))
			f.skipTheWait()
		}
		f.drain(c)
		f.is("a1", f.journal)
	})
}

func TestAHandlerThatOutlastsItsDeadline(t *testing.T) {
	onEachDriver(t, func(f *fixture) {
		slow := f.db.Pick(`SELECT pg_sleep(600)`, `WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n`)
		for i, wait := range []func(context.Context, *consumer.Tx) error{
			func(ctx context.Context, _ *consumer.Tx) error { <-ctx.Done(); return ctx.Err() },
			func(ctx context.Context, tx *consumer.Tx) error { _, _ = tx.ExecContext(ctx, slow); return nil },
			func(context.Context, *consumer.Tx) error { <-f.Context().Done(); return nil },
		} {
			// Each try is that of a new process.
			c := f.consumer(consumer.Config{MaxAttempts: 3, HandlerTimeout: 300 * time.Millisecond},
				consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
					if err := writeJournal(ctx, tx, m, e); err != nil || m.ID != "a1" {
						return err
					}
					return wait(ctx, tx)
				}))
			f.skipTheWait()
			f.publish(c, msg("a", 1, "x"), msg("b", int64(i+1), "x"))
			f.drain(c)
			require.Equal(f, []string{"retry/1", "retry/2", "dead/3"}[i], f.rows(`SELECT reason || '/' || attempts FROM postrider.held WHERE id = 'a1'`))
		}
		require.Contains(f, f.heldError("a1"), "timed out after 300ms")
		testdb.WaitFor(f, "the other stream", func() bool { // which a busy machine may have timed out too
			f.skipTheWait()
			f.drain(f.consumer(consumer.Config{}, consumer.Handle(writeJournal)))
			return f.journal() == "b1, b2, b3"
		})
	})
}

func TestShutdownChargesNothingAndAcknowledgesNothing(t *testing.T) {
	onEachDriver(t, func(f *fixture) {
		var stop context.CancelFunc
		c := f.consumer(consumer.Config{MaxAttempts: 1}, projectPages(),
			consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
				if err := writeJournal(ctx, tx, m, e); err != nil || stop == nil {
					return err
				}
				stop()
				<-ctx.Done()
				return errors.New("interrupted")
			}))
		batch := []outbox.Message{msg("a", 1, "x"), msg("b", 1, "x")}
		for range 20 {
			ctx, cancel := context.WithCancel(f.Context())
			stop = cancel
			results := c.Publish(ctx, batch)
			require.Len(f, results, 2)
			for _, err := range results {
				require.ErrorIs(f, err, context.Canceled)
			}
		}
		f.is("", f.held)
		stop = nil
		f.publish(c, batch...)
		f.is("a=x, b=x", f.pages)
		f.is("a1, b1", f.journal)
	})
}

func TestAMissingTableIsAnOutage(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{MaxAttempts: 1}, projectPages())
		f.publish(c, msg("a", 1, "x"))
		f.exec(`ALTER TABLE pages RENAME TO away`)
		batch := []outbox.Message{msg("a", 2, "y")}
		require.True(f, retry.IsOutage(c.Publish(f.Context(), batch)[0]))
		require.ErrorContains(f, c.Publish(f.Context(), batch)[0], "table pages does not exist")
		f.exec(`ALTER TABLE away RENAME TO pages`)
		f.publish(c, batch...)
		f.is("a=xy", f.pages)
		f.is("", f.held)
	})
}

func TestTheDatabasesOwnFailuresChargeNoAttempt(t *testing.T) {
	t.Parallel()
	f := newFixture(t, testdb.Open(t, testdb.PostgresURL(t)))
	statements := []string{
		`DO $$ BEGIN RAISE deadlock_detected; END $$`,
		`DO $$ BEGIN RAISE serialization_failure; END $$`,
		`DO $$ BEGIN RAISE disk_full; END $$`,
		`SELECT pg_terminate_backend(pg_backend_pid())`,
		`SET TRANSACTION READ ONLY; DELETE FROM journal`,
	}
	var calls atomic.Int32
	c := f.consumer(consumer.Config{MaxAttempts: 1, MaxBackoff: time.Millisecond},
		consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
			if n := int(calls.Add(1)); n <= len(statements) {
				_, err := tx.ExecContext(ctx, statements[n-1])
				return fmt.Errorf("wrapped: %w", err)
			}
			return writeJournal(ctx, tx, m, e)
		}))
	f.run(c)
	require.NoError(t, retry.Deliver(t.Context(), c, []outbox.Message{msg("a", 1, "x")}))
	f.becomes("a1", f.journal)
	require.Zero(t, c.Stats().Dead)
}

func TestConnectionsThatTurnReadOnlyAreReplaced(t *testing.T) {
	t.Parallel()
	f := newFixture(t, openPgx(t, testdb.PostgresURL(t)))
	c := f.consumer(consumer.Config{MaxAttempts: 1, MaxBackoff: time.Millisecond}, consumer.Handle(writeJournal))
	f.publish(c, msg("a", 1, "x"))
	for _, m := range []outbox.Message{msg("a", 2, "x"), loose("loose", "x")} {
		var pool []*sql.Conn
		for range 2 {
			conn, err := f.store.DB().Conn(t.Context())
			require.NoError(t, err)
			_, err = conn.ExecContext(t.Context(), `SET default_transaction_read_only = on`)
			require.NoError(t, err)
			pool = append(pool, conn)
		}
		require.NoError(t, errors.Join(pool[0].Close(), pool[1].Close()))
		require.True(t, retry.IsOutage(c.Publish(t.Context(), []outbox.Message{m})[0]))
		require.NoError(t, retry.Deliver(t.Context(), c, []outbox.Message{m}))
	}
	f.run(c)
	f.becomes("a1, a2, loose", f.journal)
	require.Zero(t, c.Stats().Dead)
}

func TestRetriesAreOnTimeInAnyZone(t *testing.T) {
	t.Parallel()
	for _, zone := range []string{"Asia/Bangkok", "America/Los_Angeles"} {
		address, err := url.Parse(testdb.PostgresURL(t))
		require.NoError(t, err)
		address.RawQuery += "&timezone=" + url.QueryEscape(zone)
		f := newFixture(t, testdb.Open(t, address.String()))
		require.Equal(t, zone, f.rows(`SHOW timezone`))

		c := f.consumer(consumer.Config{}, pagesTable().Project(failOn("!")))
		f.publish(c, msg("a", 1, "!"))
		f.drain(c)
		f.is("a1 retry/1", f.held)
		soonest, latest := time.Now().Add(25*time.Minute), time.Now().Add(time.Hour)
		require.Equal(t, "a1", f.rows(`SELECT id FROM postrider.held WHERE next_try BETWEEN $1 AND $2`, soonest.UnixMicro(), latest.UnixMicro()))

		quick := f.consumer(consumer.Config{MaxAttempts: 3, MaxBackoff: time.Millisecond}, pagesTable().Project(failOn("!")))
		f.run(quick)
		f.publish(quick, msg("b", 1, "!"))
		f.becomes("a1 retry/1, b1 dead/3", f.held)
	}
}

func TestDeathBetweenTheRowAndTheInboxLeavesNeither(t *testing.T) {
	t.Parallel()
	f := newFixture(t, testdb.Open(t, testdb.PostgresURL(t)))
	c := f.consumer(consumer.Config{MaxAttempts: 1}, projectPages())
	f.exec(`CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); END $$;
		CREATE TRIGGER die AFTER INSERT ON postrider.inbox EXECUTE FUNCTION die()`)
	batch := []outbox.Message{msg("a", 1, "x"), msg("a", 2, "y")}
	require.True(t, retry.IsOutage(c.Publish(t.Context(), batch)[0]))
	f.is("", f.pages)
	f.is("", f.held)
	f.exec(`DROP FUNCTION die CASCADE`)
	f.publish(c, batch...)
	f.is("a=xy", f.pages)
}
