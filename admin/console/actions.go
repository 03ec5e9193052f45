package console

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
)

// An action is a button. A form posts its name as "do" to the page it is on,
// with one "target" for each thing to act on.
type action struct {
	Label string
	// Warning, if set, is shown for confirmation.
	Warning     string
	NeedsReason bool
	// done is the notice. It takes the count of nouns, if there is a noun.
	done, noun string
	// keys are those that its target may have, besides "db".
	keys string
	run  func(context.Context, order) (count int64, err error)
}

// An order is an action's request for one target.
type order struct {
	*admin.Admin
	target url.Values
	reason string
	rate   float64
}

func (o order) owner() admin.Owner { return admin.Owner(o.target.Get("owner")) }
func (o order) consumer() string   { return o.target.Get("consumer") }

func (o order) rebuild(ctx context.Context, options consumer.RebuildOptions) (int64, error) {
	_, err := o.Rebuild(ctx, o.consumer(), options)
	return 1, err
}

const heldKeys = "owner cause stream id dead"

var actions = map[string]action{
	"retry": {Label: "Retry", keys: heldKeys, done: "Asked for a retry of %s.", noun: "message",
		run: func(ctx context.Context, o order) (int64, error) { return o.Retry(ctx, heldFilter(o.target), o.rate) }},
	"discard": {Label: "Discard", keys: heldKeys, done: "Asked to discard %s.", noun: "message", NeedsReason: true,
		Warning: "A discarded message is never applied or sent, and its stream moves on without it. This cannot be undone.",
		run: func(ctx context.Context, o order) (int64, error) {
			return o.Discard(ctx, heldFilter(o.target), o.reason)
		}},
	"retry-gaps": {Label: "Retry", keys: "consumer stream all", done: "Asked for a repair of %s.", noun: "gap",
		run: func(ctx context.Context, o order) (int64, error) { return o.RetryGaps(ctx, gapFilter(o.target)) }},
	"skip-gap": {Label: "Skip", keys: "consumer stream", done: "Asked to skip %s.", noun: "gap", NeedsReason: true,
		Warning: "The consumer goes on without the missing versions, and never applies them, even if they arrive. This cannot be undone.",
		run: func(ctx context.Context, o order) (int64, error) {
			return 1, o.SkipGap(ctx, o.consumer(), o.target.Get("stream"), o.reason)
		}},
	"pause": {Label: "Pause", keys: "owner", done: "Paused. Messages wait until you resume it.",
		run: func(ctx context.Context, o order) (int64, error) { return 1, o.Pause(ctx, o.owner()) }},
	"resume": {Label: "Resume", keys: "owner", done: "Resumed.",
		run: func(ctx context.Context, o order) (int64, error) { return 1, o.Resume(ctx, o.owner()) }},
	"rebuild": {Label: "Rebuild", keys: "consumer", done: "Asked for a rebuild. It stops before the cutover if any row differs.",
		run: func(ctx context.Context, o order) (int64, error) { return o.rebuild(ctx, consumer.RebuildOptions{}) }},
	"reconcile": {Label: "Compare only", keys: "consumer", done: "Asked for a comparison. It changes nothing.",
		run: func(ctx context.Context, o order) (int64, error) {
			return o.rebuild(ctx, consumer.RebuildOptions{CompareOnly: true})
		}},
	"accept-rebuild": {Label: "Cut over", keys: "consumer", done: "Asked for the cutover.",
		Warning: "The rebuilt rows replace the live rows that differ, in one transaction. This cannot be undone.",
		run:     func(ctx context.Context, o order) (int64, error) { return 1, o.AcceptRebuild(ctx, o.consumer()) }},
	"cancel-rebuild": {Label: "Cancel rebuild", keys: "consumer", done: "Cancelled. The live tables are as they were.",
		run: func(ctx context.Context, o order) (int64, error) { return 1, o.CancelRebuild(ctx, o.consumer()) }},
}

// act carries out a posted form. Its notice says what was done, even if the rest failed.
func (c *console) act(r *http.Request, actor string) (notice string, err error) {
	if c.ReadOnly {
		return "", refusal{http.StatusForbidden, "this console is read-only"}
	}
	action, known := actions[r.PostFormValue("do")]
	rate, err := strconv.ParseFloat(cmp.Or(r.PostFormValue("rate"), "0"), 64)
	switch {
	case !known:
		return "", refusal{http.StatusBadRequest, "the form names no known action, or is larger than 1 MiB"}
	case err != nil:
		return "", refusal{http.StatusBadRequest, "the rate must be a number"}
	case len(r.PostForm["target"]) == 0:
		return "", refusal{http.StatusBadRequest, "select at least one row"}
	}
	targets, err := action.parseTargets(r.PostForm["target"])
	defer c.watch.expired.Store(true)
	var total int64
	for _, target := range targets {
		// Targets are retried side by side, so they share the rate.
		o := order{target: target, reason: r.PostFormValue("reason"), rate: rate / float64(len(targets))}
		var count int64
		if o.Admin, err = c.ops.As(actor).In(target.Get("db")); err == nil {
			count, err = action.run(r.Context(), o)
		}
		if err != nil {
			break
		}
		total += count
	}
	switch {
	case total == 0 && err != nil:
		return "", err
	case total == 0:
		return "Nothing was done: no such " + action.noun + " is waiting for that.", nil
	case action.noun == "":
		return action.done, err
	}
	return fmt.Sprintf(action.done, plural(total, action.noun)), err
}

// parseTargets joins those that differ only in their id. It refuses what a filter
// would ignore, and so take to mean "everything".
func (a action) parseTargets(texts []string) (targets []url.Values, err error) {
	byRest := map[string]url.Values{}
	for _, text := range texts {
		target, err := url.ParseQuery(text)
		known, unknown := 0, len(target)
		for key := range strings.FieldsSeq(a.keys) {
			if target.Get(key) != "" {
				known, unknown = known+1, unknown-1
			}
		}
		if target.Get("db") != "" {
			unknown--
		}
		if err != nil || known == 0 || unknown > 0 {
			return nil, refusal{http.StatusBadRequest, fmt.Sprintf("the target %q is not understood", text)}
		}
		if rest := with(target, "id", target.Has("id")); byRest[rest] == nil {
			byRest[rest], targets = target, append(targets, target)
		} else if target.Has("id") {
			byRest[rest]["id"] = append(byRest[rest]["id"], target["id"]...)
		}
	}
	return targets, nil
}

// A notice crosses the redirect in a cookie, so that no link can put words on a page.
const noticeCookie = "postrider_notice"

func leaveNotice(w http.ResponseWriter, notice string) {
	http.SetCookie(w, &http.Cookie{Name: noticeCookie, Value: url.QueryEscape(notice), MaxAge: 60, HttpOnly: true, SameSite: http.SameSiteLaxMode})
}

func takeNotice(w http.ResponseWriter, r *http.Request) string {
	cookie, err := r.Cookie(noticeCookie)
	if err != nil || isRefresh(r) {
		return ""
	}
	http.SetCookie(w, &http.Cookie{Name: noticeCookie, MaxAge: -1})
	notice, _ := url.QueryUnescape(cookie.Value)
	return notice
}
