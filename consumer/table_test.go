package consumer_test

import (
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"fmt"
	"math"
	"testing"
	"time"
	"uuid"

	googleuuid "github.com/google/uuid"
	"github.com/lib/pq"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

type (
	status string
	toggle bool
	// cents and document are users' types that store themselves.
	cents    struct{ n int64 }
	document struct{ text string }
	address  struct{ City string }
	Audit    struct {
		By string `db:"by"`
	}
	Cache struct{ Hits int }
)

func (c *cents) Value() (driver.Value, error) { return c.n, nil }
func (c *cents) Scan(source any) error        { c.n = source.(int64); return nil }

func (d document) Value() (driver.Value, error) { return fmt.Appendf(nil, "%q", d.text), nil }
func (d *document) Scan(source any) error       { return json.Unmarshal(source.([]byte), &d.text) }

type everything struct {
	Tenant string `db:"tenant" postrider:"tenant"`
	ID     status `db:"id" postrider:"stream"`
	Audit
	*Cache `db:"-"`

	Text     string              `db:"order"`
	Status   status              `db:"Mixed Case"`
	Int      int64               `db:"int"`
	Small    int8                `db:"small"`
	Unsigned uint32              `db:"unsigned"`
	Duration time.Duration       `db:"duration"`
	Float    float64             `db:"float"`
	Single   float32             `db:"single"`
	Bool     bool                `db:"bool"`
	Flag     toggle              `db:"flag"`
	Bytes    []byte              `db:"bytes"`
	Time     time.Time           `db:"time"`
	TimePtr  *time.Time          `db:"time_ptr"`
	TextPtr  *string             `db:"text_ptr"`
	FlagPtr  *toggle             `db:"flag_ptr"`
	NullText sql.NullString      `db:"null_text"`
	NullTime sql.NullTime        `db:"null_time"`
	NullInt  sql.Null[int64]     `db:"null_int"`
	NullBool sql.NullBool        `db:"null_bool"`
	NullAt   sql.Null[time.Time] `db:"null_at"`
	UUID     uuid.UUID           `db:"uuid"`
	UUIDPtr  *uuid.UUID          `db:"uuid_ptr"`
	NullUUID sql.Null[uuid.UUID] `db:"null_uuid"`
	Google   googleuuid.UUID     `db:"google"`
	Cents    cents               `db:"cents"`
	Document document            `db:"document"`
	List     []string            `db:"list"`
	Map      map[string]int64    `db:"map"`
	Struct   address             `db:"struct"`
	Optional *address            `db:"optional"`
	Raw      json.RawMessage     `db:"raw"`
}

// roundTrip saves a row, and returns it as a later batch is given it, and as the same batch is.
func roundTrip[Row any](f *fixture, name, id string, row Row) (later, same Row) {
	f.Helper()
	c := f.consumer(consumer.Config{Name: name}, consumer.StreamTable[Row](name, "page").Project(func(r *Row, m outbox.Message, _ typed) error {
		switch m.Version {
		case 1:
			*r = row
		case 2:
			same = *r
		default:
			later = *r
		}
		return nil
	}))
	f.publish(c, msg(id, 1, ""), msg(id, 2, ""))
	f.publish(c, msg(id, 3, ""))
	require.Empty(f, f.rows(`SELECT error FROM postrider.held`))
	return later, same
}

func TestEveryColumnTypeComesBackAsItWasSaved(t *testing.T) {
	when := time.Date(2026, 3, 8, 2, 30, 0, 123456000, time.UTC)
	full := everything{Tenant: "acme", ID: "full", Audit: Audit{"me"}, Text: "NULL, \"q\" \\ {é} $1 {now}\n", Status: "007",
		Int: math.MinInt64, Small: -128, Unsigned: math.MaxUint32, Duration: time.Hour, Float: 0.1 + 0.2e-7, Single: 0.1, Bool: true, Flag: true,
		Bytes: []byte{0, 255, '\\'}, Time: when, TimePtr: &when, TextPtr: new("NULL"), FlagPtr: new(toggle(true)),
		NullText: sql.NullString{String: "x", Valid: true}, NullTime: sql.NullTime{Time: when, Valid: true},
		NullInt: sql.Null[int64]{V: math.MaxInt64, Valid: true}, NullBool: sql.NullBool{Valid: true}, NullAt: sql.Null[time.Time]{V: when, Valid: true},
		UUID: uuid.Max(), UUIDPtr: new(uuid.New()), NullUUID: sql.Null[uuid.UUID]{V: uuid.New(), Valid: true}, Google: googleuuid.New(),
		Cents: cents{250}, Document: document{"é"}, List: []string{"a", `\u0000`}, Map: map[string]int64{"n": math.MaxInt64},
		Struct: address{"Oslo"}, Optional: &address{"Bern"}, Raw: json.RawMessage(`[true]`)}
	empty := everything{Tenant: "acme", ID: "empty", Bytes: []byte{}, TextPtr: new(""), List: []string{}, Float: math.MaxFloat64}
	zero := everything{Tenant: "acme", ID: "zero"}
	test := func(f *fixture) {
		for _, row := range []everything{full, empty, zero} {
			later, same := roundTrip(f, "everything", string(row.ID), row)
			require.Equal(f, row, later)
			require.Equal(f, row, same)
		}
		require.Equal(f, "empty, zero", f.rows(`SELECT id FROM everything WHERE optional IS NULL AND time_ptr IS NULL AND raw IS NULL ORDER BY id`))
		require.Equal(f, "full", f.rows(`SELECT id FROM everything WHERE uuid = '`+uuid.Max().String()+`'`))

		// A fold sees what the database would keep, and cannot move its row.
		fine := when.Add(789 * time.Nanosecond).In(time.FixedZone("", -8*3600))
		later, same := roundTrip(f, "everything", "fine", everything{ID: "elsewhere", Time: fine, TimePtr: &fine})
		require.Equal(f, everything{Tenant: "acme", ID: "fine", Time: when, TimePtr: &when}, later)
		require.Equal(f, later, same)
	}
	onEachDriver(t, test)
	for _, zone := range []string{"Asia/Bangkok", "America/Los_Angeles"} {
		t.Run(zone, func(t *testing.T) { test(newFixture(t, testdb.Open(t, testdb.PostgresURL(t)+"&timezone="+zone))) })
	}
}

func TestATablesDDLServesInUsersOwnMigrations(t *testing.T) {
	onEach(t, func(f *fixture) {
		table := pagesTable().WithIndex("text")
		_, err := f.store.DB().Exec(table.DDL(f.store.Dialect()))
		require.NoError(f, err)
		c, err := consumer.New(f.store, consumer.Config{Name: "test", Handlers: []consumer.Handler{table.Project(addText)}})
		require.NoError(f, err)
		f.publish(c, msg("1", 1, "a"), msg("1", 2, "b"))
		require.Equal(f, "ab", f.rows(`SELECT text FROM pages`))
	})
}

func TestATableMadeByHandMayHaveOtherTypes(t *testing.T) {
	type row struct {
		Tenant   string         `db:"tenant" postrider:"tenant"`
		ID       string         `db:"id" postrider:"stream"`
		Status   status         `db:"status"`
		Code     string         `db:"code"`
		Price    string         `db:"price"`
		Count    int            `db:"count"`
		Day      time.Time      `db:"day"`
		Local    time.Time      `db:"local"`
		Owner    uuid.UUID      `db:"owner"`
		Tags     pq.StringArray `db:"tags"`
		Document document       `db:"document"`
	}
	t.Parallel()
	for _, store := range []*outbox.Store{testdb.Open(t, testdb.PostgresURL(t)+"&timezone=Asia/Bangkok"), openPgx(t, testdb.PostgresURL(t))} {
		f := newFixture(t, store)
		f.exec(`CREATE SCHEMA app; CREATE TYPE app.status AS ENUM ('open', 'closed');
			CREATE TABLE app.things (serial bigserial PRIMARY KEY, tenant varchar(20), id bigint, status app.status, code varchar(3),
				price numeric(8, 2), count smallint, day date, local timestamp, owner uuid, tags text[], document jsonb,
				note text NOT NULL DEFAULT 'mine', UNIQUE (id, tenant))`)
		day := time.Date(2026, 3, 8, 0, 0, 0, 0, time.UTC)
		want := row{"acme", "42", "open", "abc", "12.50", 7, day, day.Add(time.Hour), uuid.New(), pq.StringArray{"a,b", "c"}, document{"é"}}
		got, _ := roundTrip(f, "app.things", "42", want)
		require.Equal(t, want, got)
		require.Equal(t, "mine", f.rows(`SELECT note FROM app.things`))

		// What does not fit fails alone, and is not cut short.
		c := f.consumer(consumer.Config{Name: "app.things"}, consumer.StreamTable[row]("app.things", "page").Project(
			func(r *row, _ outbox.Message, e typed) error {
				*r = want
				r.Code = e.Text
				return nil
			}))
		f.publish(c, msg("7", 1, "long"), msg("word", 1, "ok"), msg("8", 1, "ok"))
		f.is("71 retry/1, word1 retry/1", f.held)
		require.Equal(t, "ok, abc", f.rows(`SELECT code FROM app.things ORDER BY id`))
	}
}

func TestRowsCanBeDeletedAndMadeAgain(t *testing.T) {
	type day struct {
		Day  time.Time `db:"day" postrider:"key"`
		Size int       `db:"size" postrider:"key"`
	}
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{},
			pagesTable().WithIndex("text").Project(func(p *page, m outbox.Message, e typed) error {
				if e.Text == "-" {
					return consumer.ErrDeleteRow
				}
				return addText(p, m, e)
			}),
			consumer.SharedTable[day]("days").ProjectShared(
				func(m outbox.Message, _ typed) day { return day{time.Unix(86400, 0), len(m.Stream.ID)} },
				func(_ *day, _ outbox.Message, e typed) error {
					if e.Text == "-" {
						return consumer.ErrDeleteRow
					}
					return nil
				}))
		f.publish(c, msg("a", 1, "x"), msg("bb", 1, "x"), msg("ccc", 1, "-"))
		f.publish(c, msg("a", 2, "-"), msg("bb", 2, "-"), msg("bb", 3, "y"))
		f.is("bb=y", f.pages)
		require.Equal(f, "2", f.rows(`SELECT size FROM days`))
		require.NoError(f, c.Migrate(f.Context()))
	})
}

func TestAMessageWithNoStreamHasNoRowThoughItNamesAStreamType(t *testing.T) {
	onEach(t, func(f *fixture) {
		m := loose("loose", "x")
		m.Stream.Type = "page"
		f.publish(f.consumer(consumer.Config{}, projectPages()), m)
		f.is("loose dead/1", f.held)
		f.is("", f.pages)
	})
}

func TestAColumnsTypeMayChangeUnderPreparedStatements(t *testing.T) {
	t.Parallel()
	f := newFixture(t, testdb.Open(t, testdb.PostgresURL(t)))
	c := f.consumer(consumer.Config{}, projectPages())
	f.publish(c, msg("a", 1, "x"))
	f.exec(`ALTER TABLE pages ALTER text TYPE varchar(9)`)
	f.publish(c, msg("a", 2, "y"))
	f.is("a=xy", f.pages)
}
