package relay_test

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

var (
	seed         = flag.Uint64("seed", 1, "seed of the random writers and restarts")
	transactions = flag.Int("transactions", 60, "transactions for each random writer")
)

// writeAtRandom runs writers until each has made n transactions or ctx ends,
// and calls committed with the id of each event that they commit.
func writeAtRandom(ctx context.Context, store *outbox.Store, seed uint64, n int, committed func(id string)) error {
	errs := make([]error, 8)
	if store.Dialect() == outbox.SQLite {
		errs = errs[:2] // more would only queue for its one lock, and starve
	}
	var writers sync.WaitGroup
	for w := range errs {
		writers.Go(func() {
			random := rand.New(rand.NewPCG(seed, uint64(w)))
			for i := 0; i < n && ctx.Err() == nil && errs[w] == nil; i++ {
				var ids []string
				ids, errs[w] = randomTransaction(context.WithoutCancel(ctx), store, random)
				for _, id := range ids {
					committed(id)
				}
			}
		})
	}
	writers.Wait()
	return errors.Join(errs...)
}

func randomTransaction(ctx context.Context, store *outbox.Store, random *rand.Rand) (ids []string, err error) {
	tx, err := store.DB().BeginTx(ctx, nil)
	if err != nil {
		return nil, err
	}
	defer tx.Rollback()
	streams := random.Perm(24)[:1+random.IntN(3)]
	slices.Sort(streams) // so that writers cannot deadlock
	for _, n := range streams {
		kept, err := randomAppend(ctx, store, tx, random, stream(fmt.Sprintf("s%d-", n)))
		if err != nil {
			return nil, err
		}
		ids = append(ids, kept...)
	}
	if random.IntN(8) == 0 { // a slow commit
		time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
	}
	if random.IntN(5) == 0 {
		return nil, tx.Rollback()
	}
	return ids, tx.Commit()
}

// randomAppend appends a few events under a savepoint, to which it may roll back.
func randomAppend(ctx context.Context, store *outbox.Store, tx *sql.Tx, random *rand.Rand, to outbox.Stream) (ids []string, err error) {
	var events []outbox.Event
	for range 1 + random.IntN(3) {
		ids = append(ids, fmt.Sprint(random.Uint64()))
		events = append(events, outbox.Raw{Type: "noted", ID: ids[len(ids)-1]})
	}
	if _, err = tx.ExecContext(ctx, `SAVEPOINT step`); err != nil {
		return nil, err
	}
	if random.IntN(10) == 0 {
		err = store.AppendUnordered(ctx, tx, "acme", events...)
	} else {
		_, err = store.Append(ctx, tx, to, outbox.AnyVersion, events...)
	}
	if err == nil && random.IntN(5) == 0 {
		ids = nil
		_, err = tx.ExecContext(ctx, `ROLLBACK TO step`)
	}
	return ids, err
}

// runSeeded restarts a relay again and again under random writers, with a flaky
// sink, and returns all that went wrong. It calls between while no relay runs.
func runSeeded(t *testing.T, store *outbox.Store, s *sink, between func()) (faults []string) {
	var committed sync.Map
	done := make(chan error, 1)
	go func() {
		done <- writeAtRandom(t.Context(), store, *seed, *transactions, func(id string) { committed.Store(id, true) })
	}()
	random, flakes := rand.New(rand.NewPCG(*seed, 100)), rand.New(rand.NewPCG(*seed, 101))
	restarts := 0
	for ; len(done) == 0 || restarts < 15; restarts++ {
		config := batchesOf(1 + random.IntN(40))
		config.ShutdownTimeout = []time.Duration{1, time.Minute}[random.IntN(2)]
		ctx, cancel := context.WithCancel(t.Context())
		left, crash := 1+random.IntN(40), random.IntN(3) == 0
		s.play(func(context.Context, *outbox.Message) error {
			if left--; left == 0 {
				if crash { // none of its later writes count
					exec(t, store, `UPDATE postrider.routes SET leader = 'crashed'`)
				}
				cancel()
			}
			if flakes.IntN(30) == 0 {
				return []error{errDown, errPoison, errTooBig}[flakes.IntN(3)]
			}
			return nil
		})
		r := newRelay(t, store, config, to(s))
		ended := outcome(t, func(context.Context) error { return r.Run(ctx) })
		testdb.WaitFor(t, "progress", func() bool {
			requestRetry(t, store, 0)
			return ctx.Err() != nil || len(done) > 0 && s.distinct() == column[int](t, store, `SELECT count(*) FROM postrider.messages`)[0]
		})
		cancel()
		require.NoError(t, ended())
		exec(t, store, `UPDATE postrider.routes SET lease_until = 0`)
		between()
	}
	require.NoError(t, <-done)
	s.heal()
	requestRetry(t, store, 0)
	require.NoError(t, drain(t, store, quick(), to(s)))

	t.Logf("seed %d: %d messages, %d restarts", *seed, s.distinct(), restarts)
	for id := range committed.Range {
		if !s.ids[id.(string)] {
			faults = append(faults, fmt.Sprint(id, " was lost"))
		}
	}
	for id := range s.ids {
		if _, ok := committed.Load(id); !ok {
			faults = append(faults, id+" was never committed")
		}
	}
	return append(faults, s.faults...)
}

func TestEveryCommitArrivesInStreamOrder(t *testing.T) {
	eachSink(t, func(t *testing.T, store *outbox.Store, s *sink) {
		require.Empty(t, runSeeded(t, store, s, func() {}))
	})
}

// The same run must catch a relay that forgets its holes at a restart.
func TestSeededRunCatchesACursorWithoutHoles(t *testing.T) {
	t.Parallel()
	store := postgres(t)
	slow := writeIn(t, store, begin(t, store), "a") // so that there is a hole under any schedule
	faults := runSeeded(t, store, newLenientSink(), func() {
		// A cursor's holes follow its event id.
		exec(t, store, `UPDATE postrider.routes r SET cursor = substring(cursor FOR position(id::bytea IN cursor) + length(id) - 1)
			FROM postrider.messages m WHERE m.position = r.position`)
		if slow != nil && routeHas(t, store, `position > 1`) {
			require.NoError(t, slow.Commit())
			slow = nil
			write(t, store, "a")
		}
	})
	t.Logf("%d faults", len(faults))
	require.Contains(t, faults, "a2 came early")
}
