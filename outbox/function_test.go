package outbox_test

import (
	"encoding/binary"
	"strconv"
	"strings"
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func TestTheSQLFunctionAppendsAsGoDoes(t *testing.T) {
	store := postgres(t)
	require.Equal(t, 1, value[int](t, store, `SELECT postrider.append('acme', 'order', '1', 0, 'a', '{}')`))
	require.EqualValues(t, 2, testdb.Append(t, store, order(1), named("b")))
	require.Equal(t, 3, value[int](t, store, `SELECT postrider.append('acme', 'order', '1', NULL, 'c', '\x00ff', topic => 't', key => 'k', id => 'own',
		content_type => 'x/y', headers => '{"h": "ü"}', occurred_at => '2020-01-02 03:04:05.678901+07', baseline => true)`))
	require.Equal(t, 0, value[int](t, store, `SELECT postrider.append(NULL, NULL, NULL, NULL, 'd', '')`))

	log := testdb.ReadAll(t, store)
	id := uuid.MustParse(log[0].ID)
	require.Equal(t, []byte{7, 0b10}, []byte{id[6] >> 4, id[8] >> 6}, "its version and variant")
	require.WithinDuration(t, log[0].OccurredAt, time.UnixMilli(int64(binary.BigEndian.Uint64(id[:])>>16)), time.Minute)
	require.Equal(t, []any{"order", "application/json", "{}"}, []any{log[0].Topic, log[0].ContentType, string(log[0].Payload)})
	require.Equal(t, outbox.Message{ID: "own", Stream: order(1), Version: 3, Type: "c", Topic: "t", Key: "k", ContentType: "x/y", Position: 3,
		Headers: map[string]string{"h": "ü"}, OccurredAt: time.Date(2020, 1, 1, 20, 4, 5, 678901000, time.UTC), Payload: []byte{0, 0xff}, Baseline: true}, log[2])
	require.False(t, log[3].HasStream())

	_, err := store.DB().Exec(`SELECT postrider.append('acme', 'order', '1', 1, 'lost', '')`)
	require.Equal(t, "PR001", sqldb.State(err))
	require.ErrorContains(t, err, "at version 3, not the expected 1")
}

func TestATriggerCanAppend(t *testing.T) {
	store := postgres(t)
	run(t, store.DB(), `CREATE TABLE orders (id serial)`,
		`CREATE FUNCTION placed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			PERFORM postrider.append('acme', 'order', NEW.id::text, 0, 'placed', convert_to(to_json(NEW)::text, 'UTF8')); RETURN NULL; END $$`,
		`CREATE TRIGGER placed AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION placed()`, `INSERT INTO orders DEFAULT VALUES`)
	require.Equal(t, `{"id":1}`, string(testdb.ReadAll(t, store)[0].Payload))
}

func TestTheSQLFunctionHasTheLimitsOfGo(t *testing.T) {
	store := postgres(t)
	const ok = `'acme', 'order', '1', NULL, 't', `
	limits := strings.NewReplacer("PAYLOAD", strconv.Itoa(outbox.DefaultMaxPayloadBytes), "HEADERS", strconv.Itoa(outbox.MaxHeaderBytes), "NAME", strconv.Itoa(outbox.MaxNameBytes))
	for arguments, want := range map[string]string{
		`'', 'order', '', NULL, 't', ''`:                            "placeholder",
		`'', 'order', '0', NULL, 't', ''`:                           "placeholder",
		`'', 'order', NULL, NULL, 't', ''`:                          "placeholder",
		`'', 'order', '` + uuid.Nil().String() + `', NULL, 't', ''`: "placeholder",
		`'', NULL, '1', NULL, 't', ''`:                              "stream type is empty",
		`'', NULL, NULL, 0, 't', ''`:                                "needs a stream",
		`'', 'order', '1', -1, 't', ''`:                             "negative",
		`'', 'order', '1', NULL, NULL, ''`:                          "event type is empty",
		`repeat('x', NAME + 1), 'order', '1', NULL, 't', ''`:        "tenant: 256 bytes, over the limit of NAME",
		ok + `NULL`:                                                         "payload is NULL",
		ok + `repeat('x', PAYLOAD + 1)::bytea`:                              "over the limit of PAYLOAD",
		ok + `'xx', max_payload_bytes => 1`:                                 "over the limit of 1",
		ok + `'', key => repeat('é', 128)`:                                  "key: 256 bytes",
		ok + `'', occurred_at => 'infinity'`:                                "years 1 to 9999",
		ok + `'', headers => '[]'`:                                          "object of strings",
		ok + `'', headers => '{"h": 1}'`:                                    "object of strings",
		ok + `'', headers => '{"": "x"}'`:                                   "name is empty",
		ok + `'', headers => jsonb_build_object('h', repeat('x', HEADERS))`: "over the limit of HEADERS",
		ok + `'', headers => jsonb_build_object(repeat('x', NAME + 1), '')`: "header name: 256",
	} {
		_, err := store.DB().Exec(`SELECT postrider.append(` + limits.Replace(arguments) + `)`)
		require.ErrorContains(t, err, limits.Replace(want), arguments)
	}
	require.Equal(t, 1, value[int](t, store, limits.Replace(`SELECT postrider.append(`+ok+`repeat('x', PAYLOAD)::bytea,
		key => repeat('x', NAME), headers => jsonb_build_object('h', repeat('x', HEADERS - 1)))`)))
}
