package console_test

import (
	"context"
	"errors"
	"fmt"
	"html"
	"io"
	"log/slog"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/admin/console"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestMain(m *testing.M) { testdb.Main(m) }

const token = "a-token-for-the-tests"

var quiet = slog.New(slog.DiscardHandler)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type changed struct {
	Failure string `json:"failure,omitempty"`
}

func (changed) EventType() string { return "order.changed" }

func event(id, failure string) outbox.Raw {
	raw := must(outbox.Encode(changed{failure}))
	raw.ID = id
	return raw
}

type orderRow struct {
	Tenant  string `db:"tenant" postrider:"tenant"`
	Order   string `db:"id" postrider:"stream"`
	Changes int64  `db:"changes"`
}

func order(id string) outbox.Stream { return outbox.Stream{Tenant: "acme", Type: "order", ID: id} }

// A world is a log, the route "main" and the consumer "billing", which counts each
// order's changes. Until it is fixed, events with a failure fail and its archive is down.
type world struct {
	*outbox.Store
	t        testing.TB
	ops      *admin.Admin
	consumer *consumer.Consumer
	fixed    atomic.Bool
}

func newWorld(t testing.TB, store *outbox.Store) *world {
	w := &world{Store: store, t: t, ops: must(admin.New(admin.Database{Store: store}))}
	w.consumer = must(consumer.New(store, consumer.Config{Name: "billing", Logger: quiet, Archive: w, GapGrace: time.Hour, MaxBackoff: time.Hour,
		Handlers: []consumer.Handler{consumer.StreamTable[orderRow]("orders", "order").Project(func(row *orderRow, _ outbox.Message, e changed) error {
			if e.Failure != "" && !w.fixed.Load() {
				return outbox.Permanent(errors.New(e.Failure))
			}
			row.Changes++
			return nil
		})}}))
	require.NoError(t, w.consumer.Migrate(t.Context()))
	require.NoError(t, w.consumer.Drain(t.Context()))
	w.deliver()
	return w
}

func eachWorld(t *testing.T, test func(*testing.T, *world)) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) { test(t, newWorld(t, store)) })
}

func (w *world) Fetch(ctx context.Context, spans []outbox.Span, each func([]outbox.Message) error) error {
	if !w.fixed.Load() {
		return errors.New("the archive is down")
	}
	return w.Store.Fetch(ctx, spans, each)
}

// deliver relays the log to the consumer, but loses the messages whose ids start with "lost".
func (w *world) deliver() {
	lossy := outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		for _, m := range batch {
			if !strings.HasPrefix(m.ID, "lost") {
				if err := errors.Join(w.consumer.Publish(ctx, []outbox.Message{m})...); err != nil {
					return outbox.FailAll(len(batch), err)
				}
			}
		}
		return nil
	})
	require.NoError(w.t, must(relay.New(w.Store, relay.Config{Logger: quiet}, relay.Route{Name: "main", Sink: lossy})).Drain(w.t.Context()))
}

// plant leaves two dead letters of one cause in orders 1 and 2, one of another
// cause with a message behind it in order 3, and gaps in orders 4 and 5.
func (w *world) plant() {
	testdb.Append(w.t, w.Store, order("1"), event("d1", "100 over the limit"))
	testdb.Append(w.t, w.Store, order("2"), event("d2", "250 over the limit"))
	testdb.Append(w.t, w.Store, order("3"), event("d3", "no such currency"), event("b3", ""))
	testdb.Append(w.t, w.Store, order("4"), event("a4", ""), event("lost4", ""), event("c4", ""))
	testdb.Append(w.t, w.Store, order("5"), event("a5", ""), event("lost5", ""), event("c5", ""))
	w.deliver()
}

func (w *world) run() {
	testdb.Background(w.t, func(ctx context.Context) error { return w.consumer.Run(ctx) })
}

func (w *world) exec(statement string, args ...any) {
	must(sqldb.Of(w.Store).WithTimeout(0).Exec(w.t.Context(), statement, args...))
}

// waitForChanges waits until the orders, in turn, have these counts of changes.
func (w *world) waitForChanges(want ...int64) {
	w.t.Helper()
	testdb.WaitFor(w.t, fmt.Sprint("the counts ", want), func() bool {
		var counts []int64
		require.NoError(w.t, sqldb.Of(w.Store).View(w.t.Context(), func(tx *sqldb.Tx) (err error) {
			counts, err = tx.Column[int64](`SELECT changes FROM orders ORDER BY id`)
			return err
		}))
		return fmt.Sprint(counts) == fmt.Sprint(want)
	})
}

// actions returns the record, oldest first.
func (w *world) actions() (lines []string) {
	for _, a := range must(w.ops.Actions(w.t.Context(), 0)) {
		lines = append([]string{strings.TrimSpace(fmt.Sprintf("%s: %s %d %s", a.Actor, a.Verb, a.Count, a.Reason))}, lines...)
	}
	return lines
}

// A visitor keeps cookies and follows redirects, and sends its header with each request.
type visitor struct {
	t      testing.TB
	base   string
	header http.Header
	client *http.Client
}

func visit(t testing.TB, handler http.Handler, prefix string) visitor {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return visitor{t, server.URL + prefix, http.Header{}, &http.Client{Jar: must(cookiejar.New(nil))}}
}

// operator visits a console with the bearer token.
func (w *world) operator(config console.Config) visitor {
	config.Token, config.Logger = token, quiet
	v := visit(w.t, must(console.New(w.ops, config)), "/")
	v.header.Set("Authorization", "Bearer "+token)
	return v
}

type answer struct {
	status int
	header http.Header
	url    *url.URL
	body   string
}

func (v visitor) send(method, page, form string) answer {
	v.t.Helper()
	request := must(http.NewRequestWithContext(v.t.Context(), method, v.base+page, strings.NewReader(form)))
	request.Header = v.header.Clone()
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	response, err := v.client.Do(request)
	require.NoError(v.t, err)
	defer response.Body.Close()
	return answer{response.StatusCode, response.Header, response.Request.URL, string(must(io.ReadAll(response.Body)))}
}

func (v visitor) get(page string) answer { return v.send(http.MethodGet, page, "") }

func (v visitor) post(page, do, reason string, targets ...string) answer {
	return v.send(http.MethodPost, page, url.Values{"do": {do}, "reason": {reason}, "target": targets}.Encode())
}

var tag = regexp.MustCompile(`<[^>]*>`)

// text is what the page says, with single spaces.
func (a answer) text() string {
	return strings.Join(strings.Fields(html.UnescapeString(tag.ReplaceAllString(a.body, " "))), " ")
}

// find returns the first group of each match in the page's source.
func (a answer) find(pattern string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(a.body, -1) {
		found = append(found, html.UnescapeString(match[1]))
	}
	return found
}

// crawl returns the pages and files that the first page leads to, by URL, up to some of each kind.
func (v visitor) crawl(ofEachKind int) map[string]answer {
	v.t.Helper()
	seen, kinds := map[string]answer{}, map[string]int{}
	for queue := []string{v.base}; len(queue) > 0; queue = queue[1:] {
		if _, done := seen[queue[0]]; done {
			continue
		}
		page, inside := strings.CutPrefix(queue[0], v.base)
		require.True(v.t, inside, "%s is outside the console", queue[0])
		kind, _, _ := strings.Cut(page, "?")
		if kinds[kind]++; kinds[kind] > ofEachKind {
			continue
		}
		a := v.get(page)
		require.Equal(v.t, http.StatusOK, a.status, "%s: %s", page, a.text())
		if seen[queue[0]] = a; strings.HasPrefix(a.header.Get("Content-Type"), "text/html") {
			for _, link := range a.find(`<[^>]* (?:href|src|action)="([^"#]+)"`) {
				queue = append(queue, must(a.url.Parse(link)).String())
			}
		}
	}
	return seen
}
