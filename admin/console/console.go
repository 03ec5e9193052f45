// Package console is the operator's web console: package admin as pages.
//
// It is an [http.Handler] that works under any prefix that ends in a slash, with
// or without [http.StripPrefix]. Its files are embedded, and its pages ask nothing
// of any other host. Every request needs the token or the host application's own
// authentication; cross-origin writes are refused; every action is recorded.
package console

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"html/template"
	"log/slog"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
)

// Config says who may use a console. Set Token, Authenticate or both.
type Config struct {
	// Token is accepted as a bearer token. A browser gives it once, in a link
	// ("?token=…") or a form, and gets a cookie that lasts 12 hours.
	Token string
	// TokenActor is the name under which the token's actions are recorded, along
	// with the client's address. The default is "console".
	TokenActor string
	// Authenticate is the host application's own check. It returns the name under
	// which the request's actions are recorded, or "" to refuse it.
	Authenticate func(*http.Request) (actor string)
	// ReadOnly refuses every action, and shows no buttons.
	ReadOnly bool
	// Logger is slog's default if nil.
	Logger *slog.Logger
}

//go:embed assets pages
var files embed.FS

const (
	contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
	readTimeout  = 10 * time.Second
	maxFormBytes = 1 << 20
)

type console struct {
	Config
	ops       *admin.Admin
	templates *template.Template
	watch     watch
}

// New returns a console for the databases of ops. It starts nothing, and reads
// them only while a page is open.
func New(ops *admin.Admin, config Config) (http.Handler, error) {
	switch {
	case ops == nil:
		return nil, errors.New("console: the Admin is nil")
	case config.Token == "" && config.Authenticate == nil:
		return nil, errors.New("console: set Config.Token or Config.Authenticate")
	case strings.ContainsFunc(config.Token, func(r rune) bool { return r <= ' ' || r > '~' }):
		return nil, errors.New("console: Config.Token must be printable ASCII with no spaces")
	}
	config.TokenActor, config.Logger = cmp.Or(config.TokenActor, "console"), cmp.Or(config.Logger, slog.Default())
	templates, err := template.New("").Funcs(templateFuncs(config.ReadOnly)).ParseFS(files, "pages/*.html")
	if err != nil {
		return nil, err
	}
	return http.NewCrossOriginProtection().Handler(&console{Config: config, ops: ops, templates: templates}), nil
}

// ServeHTTP goes by the path's last segment, and all links are relative, so the
// console need not know its prefix, even behind a proxy that removes it.
func (c *console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Security-Policy", contentPolicy)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Referrer-Policy", "same-origin")
	w.Header().Set("Cache-Control", "no-store")
	r.Body = http.MaxBytesReader(w, r.Body, maxFormBytes)

	name := lastSegment(r.URL.Path)
	if requested, _, _ := strings.Cut(r.RequestURI, "?"); name == "" && lastSegment(requested) != "" {
		redirect(w, lastSegment(requested)+"/", r.URL.Query()) // a stripped prefix that lacked its slash
		return
	}
	if asset, err := files.ReadFile("assets/" + name); err == nil {
		w.Header().Set("Cache-Control", "max-age=86400") // links to it carry its hash
		http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(asset))
		return
	}
	actor := c.admit(w, r, name)
	switch {
	case actor == "":
	case r.Method == http.MethodGet || r.Method == http.MethodHead:
		c.show(w, r, name, view{Actor: actor, Notice: takeNotice(w, r)})
	case r.Method == http.MethodPost:
		if notice, err := c.act(r, actor); err != nil {
			c.show(w, r, name, view{Actor: actor, Notice: notice, Failure: err})
		} else {
			leaveNotice(w, notice)
			redirect(w, name, r.URL.Query())
		}
	default:
		w.Header().Set("Allow", "GET, HEAD, POST")
		http.Error(w, "method not allowed", http.StatusMethodNotAllowed)
	}
}

func isRefresh(r *http.Request) bool { return r.Header.Get("Postrider-Refresh") != "" }

func lastSegment(path string) string { return path[strings.LastIndex(path, "/")+1:] }

// redirect is not http.Redirect, which would resolve the link against a stripped path.
func redirect(w http.ResponseWriter, name string, query url.Values) {
	w.Header().Set("Location", strings.TrimSuffix("./"+name+"?"+query.Encode(), "?"))
	w.WriteHeader(http.StatusSeeOther)
}

// A view is what a template gets.
type view struct {
	page
	Query  url.Values
	Actor  string
	Notice string
	// Failure is an action's error, and Error the page's own.
	Failure, Error error
	Status         snapshot
	Data           any
}

func (c *console) show(w http.ResponseWriter, r *http.Request, name string, v view) {
	ctx, cancel := context.WithTimeout(r.Context(), readTimeout)
	defer cancel()
	v.page, v.Query = pages[name], r.URL.Query()
	if v.load == nil {
		v.Title, v.Error = "Not found", refusal{http.StatusNotFound, "the console has no such page"}
	} else {
		v.Data, v.Error = v.load(ctx, c.ops, v.Query)
	}
	if answer, ok := v.Data.(http.Handler); ok && v.Error == nil {
		answer.ServeHTTP(w, r)
		return
	}
	// Other pages want the status only for their menu, so they leave it to their first refresh.
	if name == "" || isRefresh(r) {
		v.Status = c.watch.read(r.Context(), c.ops)
	} else {
		v.Status = c.watch.recent()
	}
	if v.Error != nil {
		name = "error"
	}
	err := cmp.Or(v.Failure, v.Error)
	if statusOf(err) == http.StatusInternalServerError && r.Context().Err() == nil {
		c.Logger.Error("a console request failed", "page", v.Title, "error", err)
	}
	c.render(w, statusOf(err), cmp.Or(name, "overview"), v)
}

func (c *console) render(w http.ResponseWriter, status int, name string, v view) {
	var html strings.Builder
	if err := c.templates.ExecuteTemplate(&html, name+".html", v); err != nil {
		c.Logger.Error("a console page cannot be drawn", "page", name, "error", err)
		http.Error(w, "the page cannot be drawn", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = w.Write(spellOutInvisible(html.String()))
}

// A refusal is an error with an HTTP status of its own.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

func statusOf(err error) int {
	switch refused, ok := errors.AsType[refusal](err); {
	case err == nil:
		return http.StatusOK
	case ok:
		return refused.status
	case errors.Is(err, admin.ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, admin.ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, consumer.ErrCannotRebuild):
		return http.StatusConflict
	}
	return http.StatusInternalServerError
}
