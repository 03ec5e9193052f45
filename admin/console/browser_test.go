package console_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin/console"
	"github.com/postrider/postrider/internal/testdb"
)

type browser struct {
	t   *testing.T
	ctx context.Context
}

// newBrowser fails the test on any script error, and on anything that the content policy blocks.
func newBrowser(t *testing.T) browser {
	var path string
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path == "" {
			path, _ = exec.LookPath(name)
		}
	}
	if path == "" {
		testdb.Missing(t, "neither Chromium nor Chrome is on PATH")
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.WindowSize(1280, 800))...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		switch event := event.(type) {
		case *runtime.EventExceptionThrown:
			t.Errorf("a script failed: %+v", event.ExceptionDetails.Exception)
		case *log.EventEntryAdded:
			if event.Entry.Source == "security" {
				t.Errorf("the browser blocked something: %s", event.Entry.Text)
			}
		}
	}))
	t.Cleanup(cancel)
	return browser{t, ctx}
}

// until waits for a script to be true of a loaded page.
func (b browser) until(script string) {
	b.t.Helper()
	testdb.WaitFor(b.t, script, func() bool {
		done, _ := chromedp.Run(b.ctx, chromedp.Evaluate[bool](`document.readyState === "complete" && Boolean(`+script+`)`)) // it fails between pages
		return done
	})
}

// press types keys, and waits for the page to show some text.
func (b browser) press(keys, thenShows string) {
	b.t.Helper()
	for _, key := range keys {
		// As from a real keyboard, the text goes with the key, so that a page can prevent it.
		down := *kb.Encode(key)[0]
		if kb.Keys[key].Print {
			down.Text = kb.Keys[key].Text
		}
		_, err := chromedp.Call(b.ctx, input.DispatchKeyEvent, down)
		require.NoError(b.t, err)
	}
	b.until(fmt.Sprintf(`document.body.innerText.includes(%q)`, thenShows))
}

func TestAnOperatorFixesPoisonAndGapsWithTheKeyboardAlone(t *testing.T) {
	b, w := newBrowser(t), newWorld(t, testdb.Open(t, testdb.SQLiteURL(t)))
	w.plant()
	w.run()
	mux := http.NewServeMux()
	mux.Handle("/ops/", must(console.New(w.ops, console.Config{Token: token})))
	base := visit(t, mux, "/ops/").base

	require.NoError(t, chromedp.Do(b.ctx, chromedp.Navigate(base+"?token="+token)))
	b.until(fmt.Sprintf(`location.href === %q && document.body.innerText.includes("has dead letters: 3")`, base))
	b.until(`document.querySelector(".series0 path:not(.area)").getBBox().width > 0`) // the chart grows by itself
	b.press("/d3\r", `"failure": "no such currency"`)

	// A tick and the focus stay with their row when a larger cause arrives above it.
	b.press("gd", "Grouped by cause")
	b.press("jx", "2 messages selected")
	const markup = `<img src=x onerror="document.body.remove()">`
	for _, id := range []string{"6", "7", "8"} {
		testdb.Append(t, w.Store, order(id), event("d"+id, markup))
	}
	w.deliver()
	b.until(fmt.Sprintf(`document.querySelector("tbody .error").textContent === %q`, markup))
	b.until(`document.activeElement.closest("tr").matches(":has(:checked)") && document.activeElement.closest("tr").innerText.includes("over the limit")`)

	w.fixed.Store(true)
	b.press("b\r", "Asked for a retry of 2 messages.")
	w.waitForChanges(1, 1, 1, 1)
	b.until(`!document.body.innerText.includes("over the limit")`)
	b.press("jxjxb\t\r", "Discard 4 messages?")
	b.press("bad data\r", "Asked to discard 4 messages.")
	b.until(`document.body.innerText.includes("No dead letters")`)

	b.press("gg", "acme/order/5")
	b.press("j\t\r", "Asked for a repair of 1 gap.")
	b.until(`!document.body.innerText.includes("acme/order/4")`)
	b.press("j\t\t\r", "Skip the gap in acme/order/5?")
	b.press("never written\r", "No gaps")
	w.waitForChanges(1, 1, 1, 3, 2)
	b.press("ga", "never written")
	assert.Len(t, w.actions(), 5)

	require.NoError(t, chromedp.Do(b.ctx, chromedp.EmulateViewport(360, 740)))
	for _, page := range []string{"", "messages", "stream?stream=acme/order/5", "message?id=d6&as=Hex", "rebuilds", "actions"} {
		require.NoError(t, chromedp.Do(b.ctx, chromedp.Navigate(base+page)))
		assert.LessOrEqual(t, must(chromedp.Run(b.ctx, chromedp.Evaluate[int](`document.documentElement.scrollWidth`))), 360, "%s must fit a phone", page)
	}
}
