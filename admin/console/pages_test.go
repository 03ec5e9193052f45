package console_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/admin/console"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

const checkboxes = `form="bulk" name="target" value="([^"]+)"`

func TestFindingAndFixing(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.plant()
		v := w.operator(console.Config{})
		assert.Equal(t, []string{"dead"}, v.get("").find(`consumer:billing has dead letters: 3</span><a href="([^"]+)"`))
		assert.Contains(t, v.get("search?q=+d3+").text(), "consumer:billing dead no such currency")
		assert.Contains(t, v.get("search?q=acme/order/4").text(), "billing is missing version 2")
		dead := v.get("dead")
		assert.Regexp(t, "over the limit consumer:billing 2 .* no such currency consumer:billing 1 ", dead.text())
		causes := dead.find(checkboxes)
		require.Len(t, causes, 2)

		w.fixed.Store(true)
		assert.Contains(t, v.post("dead", "retry", "", causes[0]).text(), "Asked for a retry of 2 messages.")
		assert.NotContains(t, v.get("dead").text(), "Asked", "a notice shows once")
		assert.Contains(t, v.post("dead", "discard", "test data", causes[1]).text(), "Asked to discard 1 message.")
		assert.Contains(t, v.post("dead", "discard", "again", causes[1]).text(), "Nothing was done")
		v.post("gaps", "retry-gaps", "", "stream=acme/order/4")
		v.post("gaps", "skip-gap", "never written", "consumer=billing&stream=acme/order/5")
		w.run()
		w.waitForChanges(1, 1, 1, 3, 2)
		assert.Equal(t, []string{"console from 127.0.0.1: retry 2", "console from 127.0.0.1: discard 1 test data",
			"console from 127.0.0.1: retry-gaps 1", "console from 127.0.0.1: skip-gap 1 never written"}, w.actions())
		assert.Contains(t, v.get("actions").text(), "skip-gap billing acme/order/5 never written 1 console from 127.0.0.1")
	})
}

func TestTheRateCoversAllSelectedMessages(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.plant()
		v := w.operator(console.Config{})
		v.send(http.MethodPost, "held", url.Values{"do": {"retry"}, "rate": {"0.1"}, "target": v.get("held?dead=1").find(checkboxes)[:2]}.Encode())
		list, _, err := w.ops.Held(t.Context(), admin.Filter{Reason: admin.ReasonRetry}, admin.Page{})
		require.NoError(t, err)
		require.Len(t, list, 2)
		assert.Equal(t, 10.0, list[1].NextTry.Sub(list[0].NextTry).Seconds())
	})
}

func TestBadRequestsNameTheirCauseAndDoNothing(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.plant()
		v := w.operator(console.Config{})
		for want, a := range map[string]answer{
			"400 .*Select at least one":   v.post("dead", "discard", "why"),
			`400 .*target "" is not`:      v.post("dead", "discard", "why", ""),
			`400 .*target "ids=d1" is no`: v.post("dead", "discard", "why", "id=d2", "ids=d1"),
			`400 .*target "db=x&id=" is`:  v.post("dead", "discard", "why", "db=x&id="),
			"400 .*Give a reason":         v.post("dead", "discard", " ", "id=d1"),
			"400 .*no known action":       v.post("dead", "purge", "", "id=d1"),
			"400 .*rate must be a number": v.send(http.MethodPost, "dead", "do=retry&target=dead%3D1&rate=fast"),
			"404 .*no database named":     v.post("dead", "retry", "", "db=absent&dead=1"),
			`400 .*target "consumer=x"`:   v.post("dead", "discard", "why", "consumer=x"),
			`400 .*target "id=d1" is`:     v.post("gaps", "retry-gaps", "", "id=d1"),
			"404 .*no rebuild that waits": v.post("rebuilds", "accept-rebuild", "", "consumer=billing"),
			"404 .*no such page":          v.get("absent"),
			"404 .*write TENANT/TYPE/ID":  v.get("search?q=absent"),
			"404 .*has no messages":       v.get("search?q=order/1"),
			"404 .*No message has the id": v.get("payload?id=absent"),
			"400 .*must be UTF-8":         v.get("search?q=%ff%00"),
			"400 .*not of the form":       v.get("stream?stream=1"),
			"400 .*Offset must be":        v.get("held?offset=-1"),
			"405 ":                        v.send(http.MethodDelete, "dead", ""),
		} {
			assert.Regexp(t, "^"+want, fmt.Sprint(a.status, " ", a.text()))
		}
		assert.Empty(t, w.actions())
	})
}

func TestUsersTextStaysText(t *testing.T) {
	const markup = `"><img src=x onerror='alert(1)'></pre><script>alert(2)</script>&amp;%2F?#`
	const hostile, shown = markup + "\x1b[2J\u202e", markup + `\x1b[2J\u202e`
	eachWorld(t, func(t *testing.T, w *world) {
		stream, poison := order(hostile), event(hostile, hostile)
		poison.Headers, poison.Key, poison.ContentType = map[string]string{"note": hostile}, hostile, "application/json"
		testdb.Append(t, w.Store, stream, poison, outbox.Raw{ID: "page", Type: hostile, ContentType: "text/html", Payload: []byte(hostile)})
		w.deliver()
		require.NoError(t, w.ops.As(hostile).Record(t.Context(), admin.Action{Verb: "note", Target: hostile, Reason: hostile}))

		v := w.operator(console.Config{})
		answers := v.crawl(100)
		answers["search"] = v.get("search?q=x" + url.QueryEscape(hostile))
		for link, a := range answers {
			assert.Contains(t, a.header.Get("Content-Security-Policy"), "default-src 'none'")
			if strings.Contains(link, "/payload?") {
				assert.Equal(t, "application/octet-stream", a.header.Get("Content-Type"))
			} else {
				assert.NotRegexp(t, "<img src=x|<script>|\x1b|\u202e", a.body, link)
			}
		}
		message := v.get("search?q=" + url.QueryEscape(hostile)).text()
		for _, label := range []string{"consumer:billing dead " + markup, "Event id " + shown, "Headers note " + shown} {
			assert.Contains(t, message, label)
		}
		assert.Contains(t, v.get("search?q="+url.QueryEscape(stream.String())).text(), "Stream "+order(shown).String())
		assert.Contains(t, v.post("held", "discard", hostile, v.get("held?dead=1").find(checkboxes)...).text(), "Asked to discard 1 message.")
	})
}

func TestAMessagesExactBytes(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		v := w.operator(console.Config{})
		for id, c := range map[string]struct{ payload, forms, shown string }{
			"json":   {`{"a": 1.0,"a":2}`, "JSON Text Hex", "{\n  \"a\": 1.0,\n  \"a\": 2\n}"},
			"text":   {"\n two\r\n", "Text Hex", "\n two\\r\n"},
			"binary": {"\x00\xffA", "Hex", "00000000  00 ff 41                                          |..A|\n"},
			"empty":  {"", "Text Hex", ""},
			"long":   {"a" + strings.Repeat("é", 40_000), "Text Hex", "a" + strings.Repeat("é", 16<<10-1)},
		} {
			testdb.Append(t, w.Store, order(id), outbox.Raw{ID: id, Type: "blob", ContentType: "application/x-test", Payload: []byte(c.payload)})
			a := v.get("message?id=" + id)
			assert.Equal(t, strings.Fields(c.forms), a.find(`href="\?as=(\w+)`), id)
			assert.Equal(t, []string{c.shown}, a.find(`(?s)<code>(.*)</code>`), id)
			assert.Equal(t, id == "long", strings.Contains(a.text(), "the first 32 KiB"), id)
			assert.Equal(t, c.payload, v.get("payload?id="+id).body, id)
		}

		testdb.Append(t, w.Store, order("1"), event("damaged", ""))
		damaged := must(w.ops.Message(t.Context(), "damaged"))
		damaged.Payload = []byte("{")
		require.Nil(t, w.consumer.Publish(t.Context(), []outbox.Message{damaged}))
		assert.Equal(t, "{", v.get("payload?id=damaged&owner=consumer:billing").body)
		assert.Equal(t, "{}", v.get("payload?id=damaged").body)
	})
}

func TestLongListsArePaged(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		var events []outbox.Event
		for i := range 70 {
			events = append(events, event(fmt.Sprint("e", i), "stuck"))
		}
		testdb.Append(t, w.Store, order("1"), events...)
		require.Nil(t, w.consumer.Publish(t.Context(), testdb.ReadAll(t, w.Store)))
		v := w.operator(console.Config{})
		for page, first := range map[string]string{"messages": "", "held": "", "stream": "?stream=acme/order/1"} {
			one := v.get(page + first)
			two := v.get(page + one.find(`href="([^"]+)">(?:Older|Next|Earlier)<`)[0])
			ids := map[string]int{}
			for _, id := range append(one.find(`"message\?id=(\w+)`), two.find(`"message\?id=(\w+)`)...) {
				ids[id]++
			}
			assert.Len(t, ids, 70, page)
			assert.Len(t, two.find(`"message\?id=(\w+)`), 20, page)
		}
	})
}

func TestTheLargestCausesOfDeadLettersComeFirst(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		for i := range 100 {
			testdb.Append(t, w.Store, order(fmt.Sprint(i+1)), event("", "rare "+strings.Repeat("x", i)), event("", ""))
		}
		testdb.Append(t, w.Store, order("a"), event("", "1 over the limit"))
		testdb.Append(t, w.Store, order("b"), event("", "2 over the limit"))
		require.Nil(t, w.consumer.Publish(t.Context(), testdb.ReadAll(t, w.Store)))
		dead := w.operator(console.Config{}).get("dead")
		assert.Regexp(t, "Oldest order.changed . over the limit consumer:billing 2 .* Further causes are not shown", dead.text())
		assert.Len(t, dead.find(checkboxes), 100, "the 100 messages behind them are one larger cause")
	})
}

func TestARebuildFromComparisonToCutover(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.fixed.Store(true)
		testdb.Append(t, w.Store, order("1"), event("a", ""), event("b", ""))
		testdb.Append(t, w.Store, order("2"), event("c", ""))
		w.deliver()
		w.exec(`UPDATE orders SET changes = 7 WHERE id = '1'`)
		w.exec(`DELETE FROM orders WHERE id = '2'`)
		v := w.operator(console.Config{})
		refused := func(do, why string) {
			a := v.post("rebuilds", do, "", "consumer=billing")
			assert.Equal(t, http.StatusConflict, a.status)
			assert.Contains(t, a.text(), why)
		}
		refused("rebuild", "none of its processes is running")
		w.run()
		testdb.WaitFor(t, "the consumer", func() bool { return v.post("rebuilds", "reconcile", "", "consumer=billing").status == http.StatusOK })
		step := func(do, until string) {
			a := v.post("rebuilds", do, "", "consumer=billing")
			require.Equal(t, http.StatusOK, a.status, a.text())
			testdb.WaitFor(t, until, func() bool { return strings.Contains(v.get("rebuilds").text(), until) })
		}
		step("reconcile", "Compared only, and found 2 differing rows.")
		step("rebuild", "Nothing has changed yet.")
		refused("reconcile", "let it end or cancel it")
		step("cancel-rebuild", "cancelled")
		step("rebuild", "Nothing has changed yet.")
		text := v.get("rebuilds").text()
		for _, want := range []string{"Cut over", "3 of 3 events", "orders 1 2 1 0 1", "different orders acme/1 changes 7 2", "missing orders acme/2 Only in the rebuilt table"} {
			assert.Contains(t, text, want)
		}
		w.waitForChanges(7)
		step("accept-rebuild", "Cut over to revision")
		w.waitForChanges(2, 1)
	})
}

func TestAnUnreadableDatabaseDoesNotLookHealthy(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		require.NoError(t, w.Close())
		v := w.operator(console.Config{})
		assert.Regexp(t, "database is closed.* Longest lag unknown .*The database cannot be read", v.get("").text())
		assert.Equal(t, http.StatusInternalServerError, v.get("dead").status)
	})
}
