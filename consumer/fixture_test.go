package consumer_test

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func TestMain(m *testing.M) { testdb.Main(m) }

// typed adds its text to a page, so a page shows any loss, repeat or reordering.
type typed struct {
	Text string `json:"text"`
}

func (typed) EventType() string { return "page.typed" }

// copied is a page's baseline.
type copied struct {
	Text string `json:"text"`
}

func (copied) EventType() string { return "page.copied" }
func (copied) IsBaseline() bool  { return true }

type page struct {
	Tenant string `db:"tenant" postrider:"tenant"`
	ID     string `db:"id" postrider:"stream"`
	Text   string `db:"text"`
}

type letterCount struct {
	Letter string `db:"letter" postrider:"key"`
	N      int64  `db:"n"`
}

func pagesTable() *consumer.Table[page] { return consumer.StreamTable[page]("pages", "page") }

func addText(p *page, _ outbox.Message, e typed) error {
	p.Text += e.Text
	return nil
}

func projectPages() consumer.Handler { return pagesTable().Project(addText) }

func lettersTable() *consumer.Table[letterCount] { return consumer.SharedTable[letterCount]("letters") }

func countLetters() consumer.Handler { return countLettersIn(lettersTable()) }

func countLettersIn(letters *consumer.Table[letterCount]) consumer.Handler {
	return letters.ProjectShared(
		func(_ outbox.Message, e typed) letterCount { return letterCount{Letter: e.Text} },
		func(row *letterCount, _ outbox.Message, _ typed) error {
			row.N++
			return nil
		})
}

// writeJournal is a transactional handler's work.
func writeJournal(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO journal (id, text) VALUES ($1, $2)`, m.ID, e.Text)
	return err
}

func pageStream(id string) outbox.Stream { return outbox.Stream{Tenant: "acme", Type: "page", ID: id} }

// at returns an event as a version of a page. Its id is like "a1".
func at(id string, version int64, event outbox.Event) outbox.Message {
	raw, err := outbox.Encode(event)
	if err != nil {
		panic(err)
	}
	return outbox.Message{ID: fmt.Sprint(id, version), Stream: pageStream(id), Version: version, Type: raw.Type, Topic: "page",
		ContentType: outbox.ContentTypeJSON, Payload: raw.Payload, Baseline: raw.Baseline, OccurredAt: time.Now().UTC().Truncate(time.Microsecond)}
}

func msg(id string, version int64, text string) outbox.Message { return at(id, version, typed{text}) }

func loose(id, text string) outbox.Message {
	m := msg("", 0, text)
	m.ID, m.Stream = id, outbox.Stream{Tenant: "acme"}
	return m
}

func tombstone(id string, version int64) outbox.Message {
	m := msg(id, version, "")
	m.Payload, m.Erased = []byte{}, true
	return m
}

// tenantsTombstone stands for the messages that loose has made so far.
func tenantsTombstone() outbox.Message {
	m := loose("tenants", "")
	m.Type, m.Payload, m.Erased = outbox.TombstoneType, []byte{}, true
	return m
}

// A fixture is a database, and the log of the consumers on it.
type fixture struct {
	*testing.T
	store *outbox.Store
	db    sqldb.DB
	logs  *lockedBuffer
}

type lockedBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}

func newFixture(t *testing.T, store *outbox.Store) *fixture {
	f := &fixture{t, store, sqldb.Of(store), &lockedBuffer{}}
	f.exec(`CREATE TABLE IF NOT EXISTS journal (id text NOT NULL, text text NOT NULL)`)
	return f
}

// onEach runs test on SQLite and on PostgreSQL.
func onEach(t *testing.T, test func(f *fixture)) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, store *outbox.Store) { test(newFixture(t, store)) })
}

// onEachDriver also runs it through pgx, for what may depend on the driver.
func onEachDriver(t *testing.T, test func(f *fixture)) {
	onEach(t, test)
	t.Run("pgx", func(t *testing.T) { test(newFixture(t, openPgx(t, testdb.PostgresURL(t)))) })
}

func openPgx(t *testing.T, url string) *outbox.Store {
	db, err := sql.Open("pgx", url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	store, err := outbox.NewPostgres(db, outbox.Config{})
	require.NoError(t, err)
	require.NoError(t, store.Migrate(t.Context()))
	return store
}

// consumer returns a migrated consumer. Unless config says otherwise, it is
// named "test", and a retry is an hour away.
func (f *fixture) consumer(config consumer.Config, handlers ...consumer.Handler) *consumer.Consumer {
	f.Helper()
	if config.Name == "" {
		config.Name = "test"
	}
	if config.MinBackoff == 0 && config.MaxBackoff == 0 {
		config.MinBackoff = time.Hour
	}
	config.Handlers, config.Logger = handlers, slog.New(slog.NewTextHandler(f.logs, &slog.HandlerOptions{Level: slog.LevelDebug}))
	c, err := consumer.New(f.store, config)
	require.NoError(f, err)
	require.NoError(f, c.Migrate(f.Context()))
	return c
}

func (f *fixture) publish(c *consumer.Consumer, batch ...outbox.Message) {
	f.Helper()
	require.Nil(f, c.Publish(f.Context(), batch))
}

func (f *fixture) drain(c *consumer.Consumer) {
	f.Helper()
	require.NoError(f, c.Drain(f.Context()))
}

func (f *fixture) run(c *consumer.Consumer) (stop func()) {
	return testdb.Background(f.T, func(ctx context.Context) error { return c.Run(ctx) })
}

func (f *fixture) exec(query string, args ...any) {
	f.Helper()
	_, err := f.db.Exec(f.Context(), query, args...)
	require.NoError(f, err)
}

// rows returns a query's one text column, its rows joined by ", ".
func (f *fixture) rows(query string, args ...any) string {
	f.Helper()
	var rows []string
	require.NoError(f, f.db.View(f.Context(), func(tx *sqldb.Tx) (err error) {
		rows, err = tx.Column[string](query, args...)
		return err
	}))
	return strings.Join(rows, ", ")
}

func (f *fixture) pages() string {
	return f.rows(`SELECT id || '=' || text FROM pages ORDER BY tenant, id`)
}

func (f *fixture) letters() string {
	return f.rows(`SELECT letter || '=' || n FROM letters ORDER BY letter`)
}

func (f *fixture) journal() string { return f.rows(`SELECT id FROM journal ORDER BY id`) }

// held lists what is held, like "a1 retry/2, a2 behind", with the attempts if there were any.
func (f *fixture) held() string {
	return f.rows(`SELECT id || ' ' || reason || CASE WHEN attempts > 0 THEN '/' || attempts ELSE '' END
		FROM postrider.held ORDER BY owner, lane, version, id`)
}

func (f *fixture) heldError(id string) string {
	return f.rows(`SELECT error FROM postrider.held WHERE id = $1`, id)
}

// gaps lists the ledger, like "acme/page/a..3".
func (f *fixture) gaps() string {
	return f.rows(`SELECT lane || '..' || last_version FROM postrider.gaps ORDER BY lane`)
}

func (f *fixture) is(want string, got func() string) {
	f.Helper()
	require.Equal(f, want, got())
}

func (f *fixture) becomes(want string, got func() string) {
	f.Helper()
	last := ""
	defer func() {
		if last != want {
			f.Logf("it was last %q, and the log says:\n%s", last, f.logs)
		}
	}()
	testdb.WaitFor(f, fmt.Sprintf("%q", want), func() bool {
		last = got()
		return last == want
	})
}

// asOperator acts on the held messages with some ids, as package admin does.
func (f *fixture) asOperator(ids []string, act func(tx *sqldb.Tx, seqs []int64) (int64, error)) {
	f.Helper()
	require.NoError(f, f.db.Update(f.Context(), func(tx *sqldb.Tx) error {
		seqs, err := tx.Column[int64](`SELECT seq FROM postrider.held WHERE id = ANY($1)`, ids)
		require.NoError(f, err)
		n, err := act(tx, seqs)
		require.EqualValues(f, len(ids), n)
		return err
	}))
}

func (f *fixture) retry(ids ...string) {
	f.Helper()
	f.asOperator(ids, func(tx *sqldb.Tx, seqs []int64) (int64, error) { return held.RequestRetry(tx, seqs, 0, 0) })
}

func (f *fixture) discard(ids ...string) {
	f.Helper()
	f.asOperator(ids, func(tx *sqldb.Tx, seqs []int64) (int64, error) { return held.RequestDiscard(tx, seqs, "not needed") })
}

// skipTheWait makes every timer of the held messages and the gaps run out.
func (f *fixture) skipTheWait() {
	f.exec(`UPDATE postrider.held SET next_try = {now} WHERE next_try IS NOT NULL`)
	f.exec(`UPDATE postrider.gaps SET next_try = {now}`)
}

// heldMessage reads back a held message with its bytes.
func (f *fixture) heldMessage(id string) (m outbox.Message) {
	f.Helper()
	require.NoError(f, f.db.View(f.Context(), func(tx *sqldb.Tx) error {
		var envelope, payload []byte
		require.NoError(f, tx.Row(`SELECT envelope, payload FROM postrider.held WHERE id = $1`, id).Scan(&envelope, &payload))
		err := json.Unmarshal(envelope, &m)
		m.Payload = payload
		return err
	}))
	return m
}
