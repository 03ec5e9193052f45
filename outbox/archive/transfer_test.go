package archive_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/aggregate"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/outbox/archive/file"
	"github.com/postrider/postrider/outbox/connect"
)

type noted struct {
	Text string `json:"text"`
}

func (noted) EventType() string { return "noted" }

func texts(t testing.TB, store *outbox.Store) *aggregate.Repository[[]string] {
	repository, err := aggregate.New(store, aggregate.Config[[]string]{StreamType: "order",
		Folds: []aggregate.Fold[[]string]{aggregate.On(func(s *[]string, e noted) { *s = append(*s, e.Text) })}})
	require.NoError(t, err)
	return repository
}

func takeSnapshot(t testing.TB, store *outbox.Store, stream outbox.Stream) {
	require.NoError(t, texts(t, store).Snapshot(t.Context(), stream.Tenant, stream.ID))
}

func appendUnordered(t testing.TB, store *outbox.Store, tenant string, events ...outbox.Event) {
	tx, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer tx.Rollback()
	require.NoError(t, store.AppendUnordered(t.Context(), tx, tenant, events...))
	require.NoError(t, tx.Commit())
}

func export(t testing.TB, store *outbox.Store, config archive.ExportConfig) string {
	t.Helper()
	var out strings.Builder
	_, err := archive.Export(t.Context(), store, &out, config)
	require.NoError(t, err)
	return out.String()
}

func exportAll(t testing.TB, store *outbox.Store) string {
	return export(t, store, archive.ExportConfig{})
}

func importText(t testing.TB, store *outbox.Store, text string) archive.Imported {
	t.Helper()
	done, err := archive.Import(t.Context(), store, strings.NewReader(text), archive.ImportConfig{})
	require.NoError(t, err)
	return done
}

// objects returns a file's lines without their positions, which belong to one log.
func objects(t testing.TB, text string) (found []map[string]any) {
	for line := range strings.Lines(text) {
		var object map[string]any
		require.NoError(t, json.Unmarshal([]byte(line), &object))
		delete(object, "position")
		found = append(found, object)
	}
	return found
}

func outline(t testing.TB, text string) (found []string) {
	for _, o := range objects(t, text) {
		kind, _ := o["kind"].(string)
		found = append(found, strings.TrimSpace(fmt.Sprintf("%v/%v@%v %s", o["tenant"], o["stream_id"], o["version"], kind)))
	}
	return found
}

func fill(t testing.TB, store *outbox.Store) {
	testdb.Append(t, store, order("acme", 1), notes(2)...)
	testdb.Append(t, store, order("globex", 1), outbox.Raw{Type: "odd", Payload: []byte{0, 0xff, '\n'}, ContentType: "x/y", Topic: "other", Key: "k",
		Headers: map[string]string{"nul": "\x00", "ü": "<\n>"}, OccurredAt: time.Date(1, 2, 3, 4, 5, 6, 7000, time.UTC)}, outbox.Raw{Type: "empty"}, baseline(" é "))
	takeSnapshot(t, store, order("acme", 1))
	appendUnordered(t, store, "acme", note("alone"))
	testdb.Append(t, store, order("acme", 1), note("3"))
}

func TestHistorySurvivesATripBetweenDialects(t *testing.T) {
	testdb.Each(t, func(t *testing.T, from *outbox.Store) {
		fill(t, from)
		text := exportAll(t, from)
		require.Equal(t, []string{"acme/1@1", "acme/1@2", "globex/1@1", "globex/1@2", "globex/1@3", "acme/1@2 snapshot", "acme/@0", "acme/1@3"}, outline(t, text))
		testdb.Each(t, func(t *testing.T, to *outbox.Store) {
			require.Equal(t, archive.Imported{Events: 7, Snapshots: 1}, importText(t, to, text))
			require.Equal(t, archive.Imported{Present: 8}, importText(t, to, text))
			require.Equal(t, objects(t, text), objects(t, exportAll(t, to)))

			want, got := testdb.ReadAll(t, from), testdb.ReadAll(t, to)
			for i := range want {
				want[i].Imported, want[i].Position = true, got[i].Position
			}
			require.Equal(t, want, got)
			require.EqualValues(t, 4, testdb.Append(t, to, order("acme", 1), note("4")))
			root, err := texts(t, to).Load(t.Context(), "acme", "1")
			require.NoError(t, err)
			require.Equal(t, []string{"1", "2", "3", "4"}, root.State)
		})
	})
}

func TestAnExportSelectsWholeStreams(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		fill(t, store)
		acme := []string{"acme/1@1", "acme/1@2", "acme/1@2 snapshot", "acme/1@3"}
		require.Equal(t, acme, outline(t, export(t, store, archive.ExportConfig{Streams: []outbox.Stream{order("acme", 1), order("acme", 1)}})))
		require.Equal(t, acme, outline(t, export(t, store, archive.ExportConfig{Tenants: []string{"acme"}, StreamTypes: []string{"order"}})))
		require.Empty(t, export(t, store, archive.ExportConfig{Tenants: []string{"nobody"}}))
	})
}

func eventLine(id string, version int, rest string) string {
	return fmt.Sprintf(`{"id":%q,"tenant":"acme","stream_type":"order","stream_id":"1","version":%d,"type":"noted"%s}`+"\n", id, version, rest)
}

func TestABadLineIsNamedAndNothingIsImported(t *testing.T) {
	const x = `,"payload":"x"`
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		good := eventLine("a", 1, x) + "\n" + eventLine("b", 2, x)
		for bad, want := range map[string]string{
			eventLine("c", 4, x):                                                      "version 4 cannot be next",
			eventLine("c", 2, x):                                                      "another event at version 2",
			eventLine("b", 3, x):                                                      "different stream or version",
			eventLine("b", 2, `,"payload":"y"`):                                       "different payload",
			eventLine("b", 2, x+`,"headers":{"h":""}`):                                "different set of headers",
			eventLine("c", 3, ""):                                                     `exactly one of "payload"`,
			eventLine("", 3, x):                                                       "id is empty",
			eventLine("c", 0, x):                                                      "versions start at 1",
			eventLine("c", 3, x+`,"format":2`):                                        "format 2",
			eventLine("c", 3, x+`,"format":"1"`):                                      `line 4: "format" cannot be this JSON string`,
			eventLine("c", 3, `,"payload":{}`):                                        `line 4: "payload" cannot be this JSON object`,
			eventLine("c", 3, x+`,"headers":{"h":1}`):                                 `line 4: "headers.h" cannot be this JSON number`,
			eventLine("c", 3, x+`,"kind":"other"`):                                    `kind "other"`,
			eventLine("c", 3, x+`,"defect":"d"`):                                      "defect",
			eventLine("c", 3, x+`,"topic":"\u0000"`):                                  "no NUL",
			eventLine("c", 3, x+`,"kind":"pruned"`):                                   "nothing before version 4",
			eventLine("c", 3, ",\"payload\":\"\xe9\""):                                "not UTF-8",
			eventLine("c", 3, x)[:40]:                                                 "not one whole JSON object",
			"{}\r{}":                                                                  "CR alone",
			eventLine("c", 3, x+`,"occurred_at":"2020-01-02"`):                        "RFC 3339",
			"id,version\n":                                                            "not a JSON object",
			eventLine("", 2, x+`,"kind":"snapshot"`):                                  "SnapshotVersion",
			strings.Replace(eventLine("c", 1, x), `"1"`, `"0"`, 1):                    "placeholder",
			eventLine("c", 3, `,"payload":"`+strings.Repeat("x", 1<<20+1)+`"`):        "over the limit of 1048576",
			eventLine("", 3, x+`,"kind":"snapshot","metadata":{"SnapshotVersion":3}`): "comes before that event",
		} {
			_, err := archive.Import(t.Context(), store, strings.NewReader(good+bad), archive.ImportConfig{})
			require.ErrorContains(t, err, "line 4: ")
			require.ErrorContains(t, err, want)
		}
		broken := errors.New("the disk failed")
		_, err := archive.Import(t.Context(), store, io.MultiReader(strings.NewReader(good), iotest.ErrReader(broken)), archive.ImportConfig{})
		require.ErrorIs(t, err, broken)

		var long strings.Builder // more than a batch
		for version := 1; version <= 2500; version++ {
			long.WriteString(eventLine(fmt.Sprint("e", version), version, x))
		}
		_, err = archive.Import(t.Context(), store, strings.NewReader(long.String()+"oops"), archive.ImportConfig{})
		require.ErrorContains(t, err, "line 2501: ")
		require.Equal(t, []int{0, 0}, column[int](t, store, `SELECT count(*) FROM postrider.messages UNION ALL SELECT count(*) FROM postrider.streams`))

		// A relay's output may repeat itself.
		require.Equal(t, archive.Imported{Events: 2500, Present: 2500}, importText(t, store, long.String()+long.String()))
	})
}

func TestAFileImportsHoweverItWasSaved(t *testing.T) {
	from := testdb.Open(t, testdb.SQLiteURL(t))
	fill(t, from)
	text := exportAll(t, from)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	for name, saved := range map[string]string{
		"BOM and CRLF": "\uFEFF" + strings.ReplaceAll(text, "\n", "\r\n"), "UTF-16": utf16,
		"blank lines": strings.ReplaceAll(text, "\n", " \n\n\t"), "no last newline": strings.TrimSpace(text),
	} {
		to := testdb.Open(t, testdb.SQLiteURL(t))
		importText(t, to, saved)
		require.Equal(t, objects(t, text), objects(t, exportAll(t, to)), name)
	}
}

func TestImportedHistoryIsRelayedOnlyIfAsked(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		importText(t, store, eventLine("quiet", 1, `,"payload":""`))
		_, err := archive.Import(t.Context(), store, strings.NewReader(eventLine("loud", 2, `,"payload":""`)), archive.ImportConfig{Relay: true})
		require.NoError(t, err)
		sent := drain(t, store, "r")
		require.Len(t, sent, 1)
		require.Equal(t, "loud", sent[0].ID)
	})
}

func openFile(t *testing.T, text string) *file.Archive {
	path := filepath.Join(t.TempDir(), "history.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	opened, err := file.Open(t.Context(), path)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, opened.Close()) })
	return opened
}

func TestAFileFillsInWhatWasPrunedButNotWhatWasErased(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		kept, erased, newer := order("acme", 1), order("acme", 2), order("acme", 3)
		testdb.Append(t, store, kept, notes(2)...)
		testdb.Append(t, store, erased, note("secret"))
		testdb.Append(t, store, newer, note("in the file"))
		older := openFile(t, exportAll(t, store))
		testdb.Append(t, store, newer, note("in neither"), baseline("b"))
		testdb.Append(t, store, kept, baseline("b"))
		_, err := archive.EraseStreams(t.Context(), store, []outbox.Stream{erased}, archive.EraseConfig{})
		require.NoError(t, err)
		require.EqualValues(t, 5, prune(t, store, archive.Retention{}).Messages)

		both := archive.Extend(store, older)
		messages, err := fetch(t.Context(), both, whole(kept))
		require.NoError(t, err)
		require.Equal(t, []int64{1, 2, 3}, versions(messages))
		messages, err = fetch(t.Context(), both, outbox.Span{Stream: kept, From: 1, To: 1})
		require.NoError(t, err)
		require.Equal(t, []int64{1}, versions(messages))

		messages, err = fetch(t.Context(), both, whole(erased))
		require.NoError(t, err)
		require.Equal(t, []int64{1, 2}, versions(messages))
		require.True(t, messages[0].Erased)
		require.NotContains(t, fmt.Sprintf("%s %v", messages[0].Payload, messages[0].Headers), "secret")

		messages, err = fetch(t.Context(), both, whole(newer))
		require.ErrorIs(t, err, outbox.ErrPruned)
		require.Equal(t, []int64{1}, versions(messages), "nothing follows the missing version")

		heads, err := both.Heads(t.Context(), outbox.Selection{}, outbox.Stream{})
		require.NoError(t, err)
		require.Equal(t, []int64{1, 1, 3}, []int64{heads[0].Oldest, heads[1].Oldest, heads[2].Oldest})
	})
}

func TestABadFileLeavesNoCopyBehind(t *testing.T) {
	path, temporary := filepath.Join(t.TempDir(), "bad.jsonl"), t.TempDir()
	t.Setenv("TMPDIR", temporary)
	require.NoError(t, os.WriteFile(path, []byte(eventLine("a", 2, `,"payload":""`)), 0o600))
	_, err := file.Open(t.Context(), path)
	require.ErrorContains(t, err, "line 1: ")
	left, err := os.ReadDir(temporary)
	require.NoError(t, err)
	require.Empty(t, left)
}

func FuzzImport(f *testing.F) {
	f.Add([]byte(eventLine("a", 1, `,"payload_base64":"AP8="`) + eventLine("", 1, `,"payload":"[]","kind":"snapshot","metadata":{"SnapshotVersion":1}`)))
	f.Add([]byte(eventLine("", 7, `,"payload":"","kind":"pruned"`) + eventLine("a", 8, `,"payload":"x","erased":true`)))
	f.Fuzz(func(t *testing.T, text []byte) {
		store, err := connect.Open(testdb.SQLiteURL(t), outbox.Config{})
		require.NoError(t, err)
		defer store.Close()
		require.NoError(t, store.Migrate(t.Context()))
		if _, err := archive.Import(t.Context(), store, bytes.NewReader(text), archive.ImportConfig{}); err != nil {
			require.ErrorAs(t, err, new(*archive.LineError))
			require.Empty(t, exportAll(t, store))
			return
		}
		again := importText(t, store, exportAll(t, store))
		require.Zero(t, again.Events+again.Snapshots)
	})
}
