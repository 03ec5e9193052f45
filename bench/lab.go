package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

// A lab runs benchmarks, each with servers of its own.
type lab struct {
	ctx context.Context
	// divisor shrinks every input and duration.
	divisor int
	runs    int
	out     io.Writer
	missed  int

	server   *testdb.Server
	urls     map[*outbox.Store]string
	names    int
	cleanups []func()
}

// A failure ends a benchmark. It travels as a panic, so that the measured code reads as plain steps.
type failure struct{ error }

func must(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func get[T any](value T, err error) T {
	must(err)
	return value
}

func expect[T comparable](what string, got, want T) {
	if got != want {
		must(fmt.Errorf("%s: got %v, want %v", what, got, want))
	}
}

// catch turns the failure of some steps back into an error.
func catch(steps func()) (err error) {
	defer func() {
		switch value := recover().(type) {
		case nil:
		case failure:
			err = value.error
		default:
			panic(value)
		}
	}()
	steps()
	return nil
}

func (l *lab) run(b benchmark) error {
	l.server, l.urls = nil, map[*outbox.Store]string{}
	return catch(func() { l.scoped(func() { b.run(l) }) })
}

// scoped runs steps, and then the cleanups that they added.
func (l *lab) scoped(steps func()) {
	outer := l.cleanups
	l.cleanups = nil
	defer func() {
		for _, cleanup := range slices.Backward(l.cleanups) {
			cleanup()
		}
		l.cleanups = outer
	}()
	steps()
}

func (l *lab) cleanup(do func()) { l.cleanups = append(l.cleanups, do) }

func (l *lab) size(n int) int { return max(n/l.divisor, 1) }

func (l *lab) duration(d time.Duration) time.Duration { return d / time.Duration(l.divisor) }

func (l *lab) name(prefix string) string {
	l.names++
	return fmt.Sprint(prefix, l.names)
}

func (l *lab) tempDir() string {
	dir := get(os.MkdirTemp("", "postrider-bench-"))
	l.cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// newStore returns an empty, migrated database. Both kinds flush every commit.
func (l *lab) newStore(dialect outbox.Dialect) *outbox.Store {
	url := "sqlite:" + filepath.Join(l.tempDir(), "bench.db")
	if dialect == outbox.Postgres {
		if l.server == nil {
			l.server = get(testdb.StartServer())
			l.cleanup(func() {
				l.server.Close()
				l.server = nil
			})
		}
		name := l.name("bench")
		get(l.server.Run("psql", l.server.URL("postgres"), "-c", "CREATE DATABASE "+name))
		url = l.server.URL(name)
		// Left there, it would be vacuumed during someone else's run.
		l.cleanup(func() {
			_, _ = l.server.Run("psql", l.server.URL("postgres"), "-c", "DROP DATABASE "+name+" WITH (FORCE)")
		})
	}
	store := get(connect.Open(url, outbox.Config{}))
	l.urls[store] = url
	l.cleanup(func() { _ = store.Close() })
	must(store.Migrate(l.ctx))
	return store
}

func (l *lab) exec(store *outbox.Store, query string, args ...any) {
	get(sqldb.Of(store).WithTimeout(0).Exec(l.ctx, query, args...))
}

func (l *lab) queryInt(store *outbox.Store, query string) (n int) {
	must(store.DB().QueryRowContext(l.ctx, sqldb.Of(store).Rewrite(query)).Scan(&n))
	return n
}

// settle does now what PostgreSQL would otherwise do in the middle of someone's run.
func (l *lab) settle(store *outbox.Store) {
	if store.Dialect() == outbox.Postgres {
		get(store.DB().ExecContext(l.ctx, `VACUUM ANALYZE`))
		get(store.DB().ExecContext(l.ctx, `CHECKPOINT`))
	}
}

// background runs run until stop is called, or the scope ends.
func (l *lab) background(run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(l.ctx)
	done := make(chan struct{})
	var err error
	go func() {
		defer close(done)
		err = run(ctx)
	}()
	end := func() {
		cancel()
		<-done
	}
	l.cleanup(end)
	return func() {
		end()
		must(err)
	}
}

// await waits until progress reaches goal, or for at most limit if that is set.
// It fails if there is no progress for two minutes.
func (l *lab) await(progress func() int, goal int, limit time.Duration) int {
	began, movedAt, last := time.Now(), time.Now(), 0
	for ; ; time.Sleep(time.Millisecond) {
		must(l.ctx.Err())
		switch now := progress(); {
		case now >= goal || limit > 0 && now > 0 && time.Since(began) > limit:
			return now
		case now > last:
			last, movedAt = now, time.Now()
		case time.Since(movedAt) > 2*time.Minute:
			must(fmt.Errorf("stuck at %d of %d", now, goal))
		}
	}
}
