package archive

import (
	"context"
	"maps"
	"slices"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// sameStream joins a row s of a streamSet to the rows t of its stream.
const sameStream = `t.tenant = s.tenant AND t.stream_type = s.stream_type AND t.stream_id = s.stream_id`

// ofStream finds the messages m of a row t of the streams table.
const ofStream = `FROM postrider.messages m WHERE m.tenant = t.tenant AND m.stream_type = t.stream_type AND m.stream_id = t.stream_id`

// oldestHeld is [outbox.Head.Oldest] for a row t of the streams table.
const oldestHeld = `coalesce((SELECT m.version ` + ofStream + ` AND m.version > 0 ORDER BY m.version LIMIT 1), t.version + 1)`

func newStreamSet(columns ...string) *sqldb.Set {
	return sqldb.NewSet(append([]string{"tenant text", "stream_type text", "stream_id text"}, columns...)...)
}

func streamSet(streams []outbox.Stream) *sqldb.Set {
	set := newStreamSet()
	for _, s := range streams {
		set.Add(s.Tenant, s.Type, s.ID)
	}
	return set
}

func distinct(streams []outbox.Stream) []outbox.Stream {
	return slices.Compact(slices.SortedFunc(slices.Values(streams), outbox.Stream.Compare))
}

func versionSet(versions map[outbox.Stream]int64) *sqldb.Set {
	set := newStreamSet("high bigint")
	for _, s := range slices.SortedFunc(maps.Keys(versions), outbox.Stream.Compare) {
		set.Add(s.Tenant, s.Type, s.ID, versions[s])
	}
	return set
}

// eachPage calls each with the heads of all the selected streams, a page at a time.
func eachPage(ctx context.Context, store *outbox.Store, selection outbox.Selection, after outbox.Stream, each func([]outbox.Head) error) error {
	for {
		heads, err := store.Heads(ctx, selection, after)
		if len(heads) == 0 {
			return err
		}
		if err := each(heads); err != nil {
			return err
		}
		after = heads[len(heads)-1].Stream
	}
}
