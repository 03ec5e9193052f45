package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/outbox"
)

// A page is drawn by the template of its name, from what load returns. If that
// is an http.Handler, it answers instead.
type page struct {
	Title string
	// Section is the page that the menu marks.
	Section string
	load    func(context.Context, *admin.Admin, url.Values) (any, error)
}

var pages = map[string]page{
	"":         {"Overview", "./", func(context.Context, *admin.Admin, url.Values) (any, error) { return nil, nil }},
	"messages": {"Messages", "messages", loadMessages},
	"search":   {"Search", "messages", search},
	"stream":   {"Stream", "messages", loadStream},
	"message":  {"Message", "messages", loadMessage},
	"payload":  {"Payload", "messages", download},
	"dead":     {"Dead letters", "dead", loadCauses},
	"held":     {"Held messages", "dead", loadHeld},
	"gaps":     {"Gaps", "gaps", loadGaps},
	"rebuilds": {"Rebuilds", "rebuilds", func(ctx context.Context, ops *admin.Admin, _ url.Values) (any, error) { return ops.Projections(ctx) }},
	"actions":  {"Actions", "actions", func(ctx context.Context, ops *admin.Admin, _ url.Values) (any, error) { return ops.Actions(ctx, 200) }},
}

const pageSize = 50

// A list is one page of rows. Previous and Next are links, or empty.
type list[T any] struct {
	Rows               []T
	First, Last, Total int
	Previous, Next     string
}

// readList reads the page of rows that the query's database and offset choose.
func readList[T, F any](ctx context.Context, ops *admin.Admin, query url.Values, filter F,
	read func(*admin.Admin, context.Context, F, admin.Page) ([]T, int, error)) (l list[T], err error) {
	ops, from, err := scope(ops, query, "offset")
	if err != nil {
		return l, err
	}
	offset := int(from)
	l.Rows, l.Total, err = read(ops, ctx, filter, admin.Page{Offset: offset, Limit: pageSize})
	if l.First, l.Last = offset+1, offset+len(l.Rows); offset > 0 {
		l.Previous = with(query, "offset", max(min(offset, l.Total)-pageSize, 0))
	}
	if l.Last < l.Total {
		l.Next = with(query, "offset", l.Last)
	}
	return l, err
}

// scope returns the query's database, and the number that says where its page starts.
func scope(ops *admin.Admin, query url.Values, key string) (in *admin.Admin, start int64, err error) {
	if text := query.Get(key); text != "" {
		if start, err = strconv.ParseInt(text, 10, 64); err != nil || start < 0 {
			return nil, 0, refusal{http.StatusBadRequest, key + " must be a whole number"}
		}
	}
	in, err = ops.In(query.Get("db"))
	return in, start, err
}

func heldFilter(query url.Values) admin.Filter {
	return admin.Filter{Owner: admin.Owner(query.Get("owner")), IDs: query["id"], Stream: query.Get("stream"), Cause: query.Get("cause"), Dead: query.Has("dead")}
}

func gapFilter(query url.Values) admin.GapFilter {
	return admin.GapFilter{Consumer: query.Get("consumer"), Stream: query.Get("stream")}
}

func loadHeld(ctx context.Context, ops *admin.Admin, query url.Values) (any, error) {
	return readList(ctx, ops, query, heldFilter(query), (*admin.Admin).Held)
}

func loadGaps(ctx context.Context, ops *admin.Admin, query url.Values) (any, error) {
	return readList(ctx, ops, query, gapFilter(query), (*admin.Admin).Gaps)
}

func loadCauses(ctx context.Context, ops *admin.Admin, query url.Values) (any, error) {
	const most = 100
	var data struct {
		Dead, Waiting []admin.Cause
		More          bool
	}
	causes, err := ops.Causes(ctx, heldFilter(query), most+1)
	for i, cause := range causes {
		switch {
		case i == most:
			data.More = true
		case cause.IsDead():
			data.Dead = append(data.Dead, cause)
		default:
			data.Waiting = append(data.Waiting, cause)
		}
	}
	return data, err
}

func loadMessages(ctx context.Context, ops *admin.Admin, query url.Values) (any, error) {
	ops, before, err := scope(ops, query, "before")
	if err != nil {
		return nil, err
	}
	var l list[admin.Entry]
	if l.Rows, err = ops.Recent(ctx, before, pageSize+1); len(l.Rows) > pageSize {
		l.Rows, l.Next = l.Rows[:pageSize], with(query, "before", l.Rows[pageSize-1].Position)
	}
	return l, err
}

func loadStream(ctx context.Context, ops *admin.Admin, query url.Values) (any, error) {
	ops, before, err := scope(ops, query, "before")
	if err != nil {
		return nil, err
	}
	stream, err := outbox.ParseStream(query.Get("stream"))
	if err != nil {
		return nil, refusal{http.StatusBadRequest, err.Error()}
	}
	return ops.TraceStream(ctx, stream, before, pageSize)
}

// search goes to the message or the stream that the text names.
func search(ctx context.Context, ops *admin.Admin, query url.Values) (any, error) {
	text := strings.TrimSpace(query.Get("q"))
	goTo := func(name string, query url.Values) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { redirect(w, name, query) }
	}
	if text == "" {
		return goTo("messages", nil), nil
	}
	if _, err := ops.TraceMessage(ctx, text); !errors.Is(err, admin.ErrNotFound) {
		return goTo("message", url.Values{"id": {text}}), err
	}
	for _, name := range []string{text, "/" + text} { // the tenant may be empty
		if stream, err := outbox.ParseStream(name); err == nil {
			return goTo("stream", url.Values{"stream": {stream.String()}}), nil
		}
	}
	return nil, refusal{http.StatusNotFound, fmt.Sprintf("no message has the id %q: it was never committed, has been pruned, or is in "+
		"another database. To find a stream, write TENANT/TYPE/ID", text)}
}
