package aggregate_test

import (
	"encoding/json"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/aggregate"
	"github.com/postrider/postrider/outbox/archive"
)

func TestMain(m *testing.M) { testdb.Main(m) }

// A tally spells out every event applied to it, so it shows a double apply.
type tally struct {
	Marks string `json:"marks"`
}

type (
	a      struct{}
	b      struct{}
	x      struct{}
	stated tally
)

func (a) EventType() string      { return "a" }
func (b) EventType() string      { return "b" }
func (x) EventType() string      { return "x" }
func (stated) EventType() string { return "stated" }
func (stated) IsBaseline() bool  { return true }

func mark[E outbox.Event](t *tally, e E) { t.Marks += e.EventType() }

var (
	stream     = outbox.Stream{Tenant: "acme", Type: "tally", ID: "1"}
	foldX      = aggregate.On(mark[x])
	foldStated = aggregate.On(func(t *tally, e stated) { t.Marks += e.Marks })
)

// build returns a repository that maps a, b and any others given.
func build(t testing.TB, store *outbox.Store, others ...aggregate.Fold[tally]) *aggregate.Repository[tally] {
	t.Helper()
	repository, err := aggregate.New(store, aggregate.Config[tally]{StreamType: "tally", SnapshotEvery: 3,
		Folds: append(others, aggregate.On(mark[a]), aggregate.On(mark[*b]))})
	require.NoError(t, err)
	return repository
}

func requireLoads(t *testing.T, repository *aggregate.Repository[tally], marks string, version int64) aggregate.Root[tally] {
	t.Helper()
	root, err := repository.Load(t.Context(), "acme", "1")
	require.NoError(t, err)
	require.Equal(t, []any{marks, version}, []any{root.State.Marks, root.Version})
	return root
}

func save(t *testing.T, store *outbox.Store, root aggregate.Root[tally], commit bool, events ...outbox.Event) error {
	tx, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer tx.Rollback()
	if _, err := build(t, store).Save(t.Context(), tx, root, events...); err != nil || !commit {
		return err
	}
	return tx.Commit()
}

func snapshots(t *testing.T, store *outbox.Store) (found []snapshot.Snapshot) {
	require.NoError(t, sqldb.Of(store).View(t.Context(), func(tx *sqldb.Tx) error {
		return snapshot.Of(tx, []outbox.Stream{stream}, func(s snapshot.Snapshot) error {
			found = append(found, s)
			return nil
		})
	}))
	return found
}

func exec(t *testing.T, store *outbox.Store, statement string, args ...any) {
	_, err := sqldb.Of(store).Exec(t.Context(), statement, args...)
	require.NoError(t, err)
}

func prune(t *testing.T, store *outbox.Store) {
	testdb.Append(t, store, outbox.Stream{Type: "other", ID: "1"}, a{}) // the log's last message always stays
	exec(t, store, `UPDATE postrider.messages SET stored_at = 0`)
	pruned, err := archive.Prune(t.Context(), store, archive.Retention{OlderThan: time.Hour})
	require.NoError(t, err)
	require.NotZero(t, pruned.Messages)
}

// foreign is another system's snapshot.
type foreign struct {
	marks   string
	version int
	marker  string // JSON, or empty for none
}

// importHistory imports event types and foreign snapshots, a step apart in time.
func importHistory(t *testing.T, store *outbox.Store, step time.Duration, records ...any) {
	var file strings.Builder
	version, at := 0, time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	for _, record := range records {
		at = at.Add(step)
		fmt.Fprintf(&file, `{"tenant":"acme","stream_type":"tally","stream_id":"1","occurred_at":%q,`, at.Format(time.RFC3339))
		if s, ok := record.(foreign); ok {
			if s.marker != "" {
				s.marker = `,"SnapshotVersionIsRevision":` + s.marker
			}
			fmt.Fprintf(&file, `"kind":"snapshot","type":"tally","payload":%q,"metadata":{"SnapshotVersion":%d%s}}`+"\n",
				`{"marks":"`+s.marks+`"}`, s.version, s.marker)
		} else {
			version++
			fmt.Fprintf(&file, `"id":"e%d","version":%[1]d,"type":%q,"payload":"{}"}`+"\n", version, record)
		}
	}
	_, err := archive.Import(t.Context(), store, strings.NewReader(file.String()), archive.ImportConfig{})
	require.NoError(t, err)
}

// The state "S" comes only from a snapshot, and so proves that one was used.
func TestWhichImportedSnapshotsAreUsed(t *testing.T) {
	short := foreign{marks: "ab", version: 2}
	cases := []struct {
		name    string
		history []any
		mapsX   bool
		step    time.Duration
		want    string
	}{
		{"unmarked and one short is not applied twice", []any{"a", "x", "b", short}, false, 0, "ab"},
		{"unmarked and one short, in a build that maps more", []any{"a", "x", "b", short}, true, 0, "axb"},
		{"unmarked, with its next event after it", []any{"a", "x", foreign{"S", 2, ""}, "b"}, false, 0, "Sb"},
		{"unmarked, at the head", []any{"a", "x", "b", foreign{"S", 3, ""}}, false, 0, "S"},
		{"unmarked, with one event before it and one after", []any{"x", "a", foreign{"a", 1, ""}, "b"}, false, 0, "ab"},
		{"marked, with its next event before it", []any{"a", "x", "b", foreign{"S", 2, "true"}}, false, 0, "Sb"},
		{"timestamps say that it came first", []any{"a", "x", "b", short}, false, -time.Hour, "ab"},
		{"timestamps say that it came last", []any{"a", "x", foreign{"S", 2, ""}, "b"}, false, -time.Hour, "Sb"},
		{"a string is no marker", []any{"a", "x", "b", foreign{"ab", 2, `"true"`}}, false, 0, "ab"},
		{"a number is no marker", []any{"a", "x", "b", foreign{"ab", 2, "1"}}, false, 0, "ab"},
		{"false is no marker", []any{"a", "x", "b", foreign{"ab", 2, "false"}}, false, 0, "ab"},
		{"an earlier one serves if the last cannot", []any{"a", foreign{"S", 1, ""}, "x", "b", short}, false, 0, "Sb"},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			testdb.Each(t, func(t *testing.T, store *outbox.Store) {
				if c.step == 0 {
					c.step = time.Hour
				}
				importHistory(t, store, c.step, c.history...)
				repository := build(t, store)
				if c.mapsX {
					repository = build(t, store, foldX)
				}
				requireLoads(t, repository, c.want, 3)
			})
		})
	}
}

func TestASnapshotHasARealPositionAndTakesNoVersion(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, stream, a{}, x{}, b{})
		require.NoError(t, build(t, store).Snapshot(t.Context(), "acme", "1"))
		require.EqualValues(t, 4, testdb.Append(t, store, stream, a{}))

		log, stored := testdb.ReadAll(t, store), snapshots(t, store)
		require.Len(t, log, 4, "it is not relayed")
		require.Len(t, stored, 1)
		require.IsIncreasing(t, []int64{0, log[2].Position, stored[0].Position, log[3].Position})
		requireLoads(t, build(t, store), "aba", 4)
	})
}

func TestAReaderThatKnowsNoMarkerReadsAMarkedSnapshot(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, stream, a{}, x{}, b{})
		require.NoError(t, build(t, store).Snapshot(t.Context(), "acme", "1"))
		stored := snapshots(t, store)[0]

		var older struct{ SnapshotVersion int64 }
		require.NoError(t, json.Unmarshal(stored.Metadata, &older))
		require.EqualValues(t, 3, older.SnapshotVersion)
		require.JSONEq(t, `{"marks":"ab"}`, string(stored.Payload))
		var fields map[string]any
		require.NoError(t, json.Unmarshal(stored.Metadata, &fields))
		require.Equal(t, true, fields["SnapshotVersionIsRevision"])
	})
}

func TestABuildThatMapsASkippedTypeFoldsTheStream(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, stream, a{}, x{}, b{})
		require.NoError(t, build(t, store).Snapshot(t.Context(), "acme", "1"))
		testdb.Append(t, store, stream, a{})
		require.NoError(t, build(t, store).Snapshot(t.Context(), "acme", "1")) // it inherits what the first skipped
		require.Len(t, snapshots(t, store), 1)
		requireLoads(t, build(t, store, foldX), "axba", 4)
	})
}

func TestSavingChecksTheVersionAndSnapshotsByThePolicy(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := build(t, store)
		empty := requireLoads(t, repository, "", 0)
		require.NoError(t, save(t, store, empty, true, a{}, x{}))
		require.ErrorAs(t, save(t, store, empty, true, b{}), new(*outbox.ConflictError))
		require.NoError(t, save(t, store, requireLoads(t, repository, "a", 2), true, b{}))
		require.Empty(t, snapshots(t, store))

		root := requireLoads(t, repository, "ab", 3)
		root.State.Marks = "changed by the caller"
		require.NoError(t, save(t, store, root, false, a{}))
		require.Empty(t, snapshots(t, store))
		require.NoError(t, save(t, store, root, true, a{}))
		require.Len(t, snapshots(t, store), 1)

		// What the snapshot covers is no longer read.
		exec(t, store, `UPDATE postrider.messages SET payload = $1 WHERE version <= 3`, []byte("not JSON"))
		requireLoads(t, repository, "aba", 4)
		_, err := build(t, store, foldX).Load(t.Context(), "acme", "1")
		require.ErrorContains(t, err, "version 1 (a)")
	})
}

func TestConcurrentUpdatesEachSeeTheOthers(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := build(t, store)
		var group errgroup.Group
		for range 20 {
			group.Go(func() error {
				_, err := repository.Update(t.Context(), "acme", "1", func(root aggregate.Root[tally]) ([]outbox.Event, error) {
					if strings.HasSuffix(root.State.Marks, "a") {
						return []outbox.Event{b{}}, nil
					}
					return []outbox.Event{a{}}, nil
				})
				return err
			})
		}
		require.NoError(t, group.Wait())
		requireLoads(t, repository, strings.Repeat("ab", 10), 20)
	})
}

// counted is tally after a change of shape. An old snapshot would decode into it.
type counted struct {
	Marks string `json:"marks"`
	Count int    `json:"count"`
}

func countedConfig() aggregate.Config[counted] {
	return aggregate.Config[counted]{StreamType: "tally", Folds: []aggregate.Fold[counted]{
		aggregate.On(func(c *counted, _ a) { c.Marks, c.Count = c.Marks+"a", c.Count+1 })}}
}

func loadCounted(t *testing.T, store *outbox.Store, config aggregate.Config[counted]) (counted, error) {
	repository, err := aggregate.New(store, config)
	require.NoError(t, err)
	root, err := repository.Load(t.Context(), "acme", "1")
	return root.State, err
}

func TestAChangedOrDamagedSnapshotGivesTheStateOfAFullReplay(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, stream, a{}, a{})
		require.NoError(t, build(t, store).Snapshot(t.Context(), "acme", "1"))
		testdb.Append(t, store, stream, a{})
		state, err := loadCounted(t, store, countedConfig())
		require.NoError(t, err)
		require.Equal(t, counted{"aaa", 3}, state)

		renamed, err := aggregate.New(store, aggregate.Config[tally]{StreamType: "tally", SnapshotType: "tally.v2",
			Folds: []aggregate.Fold[tally]{aggregate.On(func(t *tally, _ a) { t.Marks += "A" })}})
		require.NoError(t, err)
		requireLoads(t, renamed, "AAA", 3)

		good := snapshots(t, store)[0]
		payload, metadata := string(good.Payload), string(good.Metadata)
		for _, damaged := range [][2]string{
			{`{"marks":"ab"}`, metadata}, {payload[:5], metadata}, {"", metadata}, {payload, metadata[:9]},
			{payload, strings.Replace(metadata, `"SnapshotVersion":2`, `"SnapshotVersion":1`, 1)},
			{`{"other":"aa"}`, `{"SnapshotVersion":2}`}, {`null`, `{"SnapshotVersion":2}`},
		} {
			exec(t, store, `UPDATE postrider.snapshots SET payload = $1, metadata = $2`, []byte(damaged[0]), damaged[1])
			requireLoads(t, build(t, store), "aaa", 3)
		}
	})
}

func TestLoadingPrunedHistoryIsWholeOrRefused(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, stream, a{}, a{})
		require.NoError(t, build(t, store).Snapshot(t.Context(), "acme", "1"))
		prune(t, store)
		requireLoads(t, build(t, store), "aa", 2)

		// In a rolling deploy, an old build snapshots past an event that it cannot map.
		testdb.Append(t, store, stream, x{}, a{})
		require.NoError(t, build(t, store).Snapshot(t.Context(), "acme", "1"))
		requireLoads(t, build(t, store, foldX), "aaxa", 4)

		config := countedConfig()
		state, err := loadCounted(t, store, config)
		require.ErrorIs(t, err, outbox.ErrPruned)
		require.Zero(t, state)
		config.UpgradeSnapshot = func(_ string, payload []byte) (c counted, err error) {
			err = json.Unmarshal(payload, &c)
			c.Count = len(c.Marks)
			return c, err
		}
		state, err = loadCounted(t, store, config)
		require.NoError(t, err)
		require.Equal(t, counted{"aaa", 3}, state)
	})
}

func TestALongTailOrALargeEventIsFoldedOnceAndInOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		large := outbox.Raw{Type: "b", Payload: []byte(`{"padding":"` + strings.Repeat(" ", 100_000) + `"}`)}
		testdb.Append(t, store, stream, a{}, large, a{})
		requireLoads(t, build(t, store), "aba", 3)
		require.NoError(t, build(t, store).Snapshot(t.Context(), "acme", "1"))
		testdb.Append(t, store, stream, slices.Repeat([]outbox.Event{a{}, &b{}}, 200)...)
		requireLoads(t, build(t, store), "aba"+strings.Repeat("ab", 200), 403)
	})
}

func TestABaselineStandsForAllBeforeIt(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, stream, a{}, stated{"old a"}, b{})
		requireLoads(t, build(t, store, foldStated), "old ab", 3)
		prune(t, store)
		requireLoads(t, build(t, store, foldStated), "old ab", 3)
		_, err := build(t, store).Load(t.Context(), "acme", "1")
		require.ErrorIs(t, err, outbox.ErrPruned)
	})
}

func TestAnErasedAggregateLoadsOnlyFromALaterBaseline(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := build(t, store, foldStated)
		testdb.Append(t, store, stream, a{}, a{}, a{})
		root := requireLoads(t, repository, "aaa", 3)
		_, err := archive.EraseStreams(t.Context(), store, []outbox.Stream{stream}, archive.EraseConfig{})
		require.NoError(t, err)
		require.ErrorAs(t, save(t, store, root, true, a{}), new(*outbox.ConflictError))
		require.Empty(t, snapshots(t, store))

		testdb.Append(t, store, stream, b{})
		_, err = repository.Load(t.Context(), "acme", "1")
		require.ErrorIs(t, err, aggregate.ErrErased)
		testdb.Append(t, store, stream, stated{"new"})
		requireLoads(t, repository, "new", 6)
	})
}

func TestTextThatJSONWouldChangeIsNotSnapshotted(t *testing.T) {
	for marks, kept := range map[string]int{"caf\xc3": 0, "caf\uFFFD": 1} {
		store := testdb.Open(t, testdb.SQLiteURL(t))
		repository, err := aggregate.New(store, aggregate.Config[tally]{StreamType: "tally",
			Folds: []aggregate.Fold[tally]{aggregate.On(func(t *tally, _ a) { t.Marks = marks })}})
		require.NoError(t, err)
		testdb.Append(t, store, stream, a{})
		require.NoError(t, repository.Snapshot(t.Context(), "acme", "1"))
		requireLoads(t, repository, marks, 1)
		require.Len(t, snapshots(t, store), kept)
	}
}

// Label has only the methods of encoding/json/v2.
type Label struct{ Text string }

func (l Label) MarshalJSONTo(e *jsontext.Encoder) error { return e.WriteToken(jsontext.String(l.Text)) }

func (l *Label) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	token, err := d.ReadToken()
	l.Text = token.String()
	return err
}

func newWith[S any](noSnapshots bool) error {
	_, err := aggregate.New(&outbox.Store{}, aggregate.Config[S]{StreamType: "s", NoSnapshots: noSnapshots,
		Folds: []aggregate.Fold[S]{aggregate.On(func(*S, a) {})}})
	return err
}

func TestAStateThatJSONWouldLoseIsRefused(t *testing.T) {
	type private struct{ count int } //nolint:unused // it is there to be refused
	type tree struct {
		At       time.Time
		Children map[string][]*tree
	}
	require.ErrorContains(t, newWith[struct{ Inner []private }](false), "field count")
	require.ErrorContains(t, newWith[struct{ Any any }](false), "does not restore")
	require.ErrorContains(t, newWith[struct {
		Hidden int `json:"-"`
	}](false), "field Hidden")
	require.ErrorContains(t, newWith[struct {
		time.Time
		Count int
	}](false), "field Time")
	require.ErrorContains(t, newWith[struct {
		Label
		Count int
	}](false), "field Label")
	require.NoError(t, newWith[private](true))
	require.NoError(t, newWith[tree](false))

	_, err := aggregate.New(&outbox.Store{}, aggregate.Config[tally]{StreamType: "s", Folds: []aggregate.Fold[tally]{foldX, foldX}})
	require.ErrorContains(t, err, "folded twice")
}

func FuzzSnapshotMetadata(f *testing.F) {
	f.Add([]byte(`{"SnapshotVersion":2,"SnapshotVersionIsRevision":true,"SkippedTypes":["x"]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if metadata, err := snapshot.Parse(text); err == nil {
			again, err := snapshot.Parse(metadata.Seal(text))
			require.NoError(t, err)
			require.True(t, again.Intact(text))
			require.Equal(t, []any{metadata.Version, metadata.Complete()}, []any{again.Version, again.Complete()})
		}
	})
}
