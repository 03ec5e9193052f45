package main

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/admin/console"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func benchOperator(l *lab) {
	postrider := l.buildPostrider()
	for _, dialect := range dialects {
		l.scoped(func() {
			mess := l.newMess(l.newStore(dialect), l.size(100_000))
			l.timePages(mess)
			l.timeCommands(postrider, mess)
		})
	}
	l.atTwoSizes(100_000, []string{"postrider export", "postrider import"}, func(dialect outbox.Dialect, w workload) []float64 {
		from, to, path := l.backlog(dialect, w), l.newStore(dialect), filepath.Join(l.tempDir(), "history.jsonl")
		file := get(os.Create(path))
		defer file.Close()
		defer func() { expect("events imported", l.queryInt(to, `SELECT count(*) FROM postrider.messages`), w.events) }()
		perSecond := func(command *exec.Cmd) float64 {
			return rate(func() int {
				must(command.Run())
				return w.events
			})
		}
		export := l.command(postrider, from, "export")
		export.Stdout = file
		return []float64{perSecond(export), perSecond(l.command(postrider, to, "import", path))}
	})
}

// A mess is a log of 20 messages for each that is held, in streams of ten. Its
// route is at the start. Its consumer is half way, and holds the last message of
// every stream so far: a tenth behind a gap, a tenth as dead letters with a cause
// each, and the rest as dead letters of one cause, each with an error of its own.
type mess struct {
	*outbox.Store
	held int
}

const idPrefix = "0199b5c2-7d1e-7c3a-9f40-"

func (l *lab) newMess(store *outbox.Store, held int) mess {
	c := get(consumer.New(store, consumer.Config{Name: "notes",
		Handlers: []consumer.Handler{consumer.StreamTable[note]("notes", streamType).Project(foldNote)}}))
	must(c.Migrate(l.ctx))
	must(c.Drain(l.ctx))
	must(get(relay.New(store, relay.Config{}, relay.Route{Name: "notes", Sink: c})).Drain(l.ctx))

	l.exec(store, `WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < $1)
		INSERT INTO postrider.messages (position, version, id, stream_id, payload, occurred_at, stored_at, flags, tenant,
			stream_type, type, topic, key, content_type, headers)
		SELECT i + 1, 1 + i % 10, $2 || (100000000001 + i), CAST(1 + i / 10 AS text), $3, {now}, {now}, 0, 'acme', $4, $5, '', '', '', '' FROM n`,
		20*held, idPrefix, payload(0, 1, 256), streamType, noted{}.EventType())
	if store.Dialect() == outbox.Postgres {
		l.exec(store, `SELECT setval('postrider.positions', $1)`, 20*held)
	}
	l.exec(store, `INSERT INTO postrider.held (owner, lane, version, id, type, reason, cause, error, attempts, held_at, envelope, payload)
		SELECT 'consumer:notes', 'acme/note/' || stream_id, version, id, type, CASE WHEN position <= $1 THEN 'gap' ELSE 'dead' END,
			CASE WHEN position > 9 * $1 THEN 'rare' || stream_id ELSE 'common' END,
			CASE WHEN position > $1 THEN 'note ' || stream_id || ' is over the limit in event ' || id ELSE '' END, 1, {now}, $2, payload
		FROM postrider.messages WHERE position <= 10 * $1 AND version = 10`,
		held, string(get(outbox.Message{ID: idPrefix, Stream: streamOf(0), Type: noted{}.EventType(), Topic: streamType}.MarshalJSON())))
	l.exec(store, `INSERT INTO postrider.applied (consumer, lane, version)
		SELECT 'notes', lane, CASE reason WHEN 'gap' THEN 8 ELSE 9 END FROM postrider.held`)
	l.exec(store, `INSERT INTO postrider.gaps (consumer, lane, last_version, noticed_at, next_try)
		SELECT 'notes', lane, 9, held_at, held_at FROM postrider.held WHERE reason = 'gap'`)
	l.settle(store)
	return mess{store, held}
}

// last returns the last dead letter, which a scan finds last.
func (m mess) last() (id, stream string) {
	return fmt.Sprint(idPrefix, 100000000000+10*m.held), streamOf(m.held - 1).String()
}

// A look is a page or a command, and a pattern for what it must show.
type look struct{ name, request, shows string }

func (k look) check(shown []byte) {
	if !regexp.MustCompile("(?s)" + k.shows).Match(shown) {
		must(fmt.Errorf("%s does not show %q:\n%.4000s", k.name, k.shows, shown))
	}
}

const promptly = 200 // milliseconds

func (l *lab) timePages(m mess) {
	ops := get(admin.New(admin.Database{Store: m.Store}))
	must(ops.Record(l.ctx, admin.Action{Verb: "note", Target: "the mess"}))
	id, stream := m.last()
	count := func(n int) string { return number(float64(n)) }
	for _, k := range []look{
		{"overview", "", fmt.Sprintf(`"Lag" class="n">~%s\s.*"Lag" class="n">~%s\s.*>%s<.*>%s<`, count(20*m.held), count(10*m.held), count(m.held), count(m.held/10*9))},
		{"messages", "messages", `"Position" class="n">` + count(20*m.held)},
		{"search", "search?q=" + id, `^\./message\?id=` + id},
		{"a stream", "stream?stream=" + stream, "applied.*is over the limit in event " + id},
		{"a dead letter", "message?owner=consumer:notes&id=" + id, "is over the limit in event " + id},
		{"dead letters", "dead", "is over the limit.*<b>" + count(m.held/10*8) + "</b>"},
		{"held messages", "held", fmt.Sprint("1–50 of ", m.held)},
		{"the commonest cause", "held?cause=common-dead", fmt.Sprint("1–50 of ", m.held/10*8)},
		{"a rare cause", fmt.Sprintf("held?cause=rare%d-dead", m.held), id},
		{"gaps", "gaps", fmt.Sprint("Retry all ", m.held/10, "<.*version 9")},
		{"rebuilds", "rebuilds", "consumer=notes"},
		{"actions", "actions", "the mess"},
	} {
		// Each request goes to a new console, which has no status to reuse.
		var answer *httptest.ResponseRecorder
		l.report(on(m.Dialect(), "Console: "+k.name), " ms", atMost(promptly), l.timed(func(ctx context.Context) error {
			handler, err := console.New(ops, console.Config{Authenticate: func(*http.Request) string { return "bench" }})
			answer = httptest.NewRecorder()
			get(handler, err).ServeHTTP(answer, httptest.NewRequestWithContext(ctx, http.MethodGet, "/"+k.request, nil))
			return nil
		}))
		k.check(append([]byte(answer.Header().Get("Location")), answer.Body.Bytes()...))
	}
}

func (l *lab) command(postrider string, store *outbox.Store, args ...string) *exec.Cmd {
	return exec.CommandContext(l.ctx, postrider, append(args, "--db", l.urls[store])...)
}

func (l *lab) timeCommands(postrider string, m mess) {
	id, stream := m.last()
	run := func(k look) []byte {
		shown, err := l.command(postrider, m.Store, strings.Fields(k.request)...).CombinedOutput()
		if err != nil {
			must(fmt.Errorf("%s: %w: %s", k.name, err, bytes.TrimSpace(shown)))
		}
		return shown
	}
	for _, k := range []look{
		{"status", "status", fmt.Sprintf(`notes +\w+ +~%d .*notes +\w+ +~%d +\S+ +\S+ +%d +%d +%d `, 20*m.held, 10*m.held, m.held, m.held/10*9, m.held/10)},
		{"trace ID", "trace " + id, "consumer:notes +dead"},
		{"trace STREAM", "trace " + stream, "version 9.*consumer:notes +applied.*version 10.*consumer:notes +dead"},
		{"held list", "held list", fmt.Sprint("Showing 100 of ", m.held)},
		{"held causes", "held causes", fmt.Sprint(`common-dead +consumer:notes +dead +\S+ +`, m.held/10*8, " ")},
		{"held retry ID", "held retry " + id, "^1 message will be retried"},
		{"gaps list", "gaps list", "notes +acme/note/1 +9 "},
		{"doctor", "doctor", "cursors +ok"},
	} {
		var shown []byte
		l.report(on(m.Dialect(), "postrider "+k.name), " ms", atMost(promptly), l.timed(func(context.Context) error {
			shown = run(k)
			return nil
		}))
		k.check(shown)
	}
	common := m.held / 10 * 8
	for _, k := range []look{
		{"held retry --cause", "held retry --cause common-dead", fmt.Sprint("^", common, " messages will be retried")},
		{"held discard --cause", "held discard --cause common-retry --reason test", fmt.Sprint("^", common, " messages will be discarded")},
	} {
		l.report(on(m.Dialect(), "postrider "+k.name), "/s", target{}, rate(func() int {
			k.check(run(k))
			return common
		}))
	}
}
