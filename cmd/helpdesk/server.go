package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/telemetry/export"
	"github.com/postrider/postrider/outbox"
)

// server is the settings and the HTTP plumbing that both services share.
type server struct {
	listen string
	tokens []string
	// tenants is keyed by a token's hash, so that the time a look-up takes tells nothing of the token.
	tenants map[[sha256.Size]byte]string
}

func (s *server) addFlags(flags *pflag.FlagSet, address string) {
	flags.StringVar(&s.listen, "listen", address, "`address` of the HTTP API")
	flags.StringSliceVar(&s.tokens, "tokens", nil, "bearer tokens, as `TENANT=TOKEN,…` (required)")
}

var (
	validToken  = regexp.MustCompile(`^[A-Za-z0-9._~+/=-]{16,}$`)
	validTenant = regexp.MustCompile(`^[\pL\pN._-]{1,60}$`)
)

// readTokens names a bad entry by its number, because any part of it may be a secret.
func (s *server) readTokens() error {
	if len(s.tokens) == 0 {
		return cli.Usagef("no tokens: set POSTRIDER_TOKENS or --tokens to TENANT=TOKEN,…")
	}
	s.tenants = map[[sha256.Size]byte]string{}
	for i, entry := range s.tokens {
		tenant, token, _ := strings.Cut(entry, "=")
		tenant, token = strings.TrimSpace(tenant), strings.TrimSpace(token)
		if !validTenant.MatchString(tenant) || !validToken.MatchString(token) {
			return cli.Usagef(`tokens: entry %d must be a tenant (up to 60 letters, digits and -._), "=" and a token (16 or more letters, digits and -._~+/=)`, i+1)
		}
		hash := sha256.Sum256([]byte(token))
		if s.tenants[hash] != "" {
			return cli.Usagef("tokens: entry %d repeats an earlier token", i+1)
		}
		s.tenants[hash] = tenant
	}
	return nil
}

// routes serves the health checks to anyone, and each tenant's API to its tokens.
func (s *server) routes(store *outbox.Store, api func(tenant string) http.Handler) *http.ServeMux {
	apis := map[[sha256.Size]byte]http.Handler{}
	for hash, tenant := range s.tenants {
		apis[hash] = traced(api(tenant))
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if api := apis[sha256.Sum256([]byte(token))]; api != nil && strings.EqualFold(scheme, "Bearer") {
			api.ServeHTTP(w, r)
			return
		}
		w.Header().Set("WWW-Authenticate", "Bearer")
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusUnauthorized)
		fmt.Fprintln(w, `{"error":"the bearer token is missing or unknown"}`)
	})
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if err := ping(r.Context(), store); err != nil {
			slog.Warn("not ready", "error", err)
			http.Error(w, "the database does not answer", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return mux
}

func ping(ctx context.Context, store *outbox.Store) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	// Unlike a ping, a transaction ends with its context even if the network has gone silent.
	return sqldb.Of(store).View(ctx, func(*sqldb.Tx) error { return nil })
}

// migrateWhenUp waits for a database that is down or starting, but not for one that
// refuses. It is no failure if ctx ends first.
func migrateWhenUp(ctx context.Context, migrate func(context.Context) error) error {
	for failures := 1; ctx.Err() == nil; failures++ {
		err := migrate(ctx)
		_, unreachable := errors.AsType[*net.OpError](err)
		if !unreachable && !sqldb.IsUnavailable(err) && !errors.Is(err, io.EOF) && ctx.Err() == nil {
			return err
		}
		slog.Warn("waiting for the database", "error", err)
		retry.Sleep(ctx, retry.Outage.Delay(failures, nil))
	}
	return nil
}

// serve adds metrics and traces to the routes, and serves them until ctx ends.
func (s *server) serve(ctx context.Context, service string, routes *http.ServeMux) error {
	metrics, err := export.Metrics()
	if err != nil {
		return err
	}
	routes.Handle("GET /metrics", metrics)
	flush, err := export.Traces(ctx, service)
	if err != nil {
		return err
	}
	defer flush()
	listener, err := listen(s.listen)
	if err != nil {
		return err
	}
	slog.Info("listening", "address", listener.Addr().String())
	return serveOn(ctx, listener, routes)
}

func listen(address string) (net.Listener, error) {
	if address == "" { // net.Listen would take every interface
		return nil, cli.Usagef("listen: the address is empty")
	}
	listener, err := net.Listen("tcp", address)
	return listener, cli.WithStatus(cli.ExitUsage, err)
}

// traced continues the caller's trace. Append stores the span with each event,
// and so the trace goes on into the consumer.
func traced(api http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
		ctx, span := otel.Tracer("helpdesk").Start(ctx, "HTTP", trace.WithSpanKind(trace.SpanKindServer))
		defer span.End()
		r = r.WithContext(ctx)
		api.ServeHTTP(w, r)
		span.SetName(cmp.Or(r.Pattern, "HTTP"))
	})
}

// serveOn serves until ctx ends, and then gives the requests in flight a few seconds.
func serveOn(ctx context.Context, listener net.Listener, handler http.Handler) error {
	web := &http.Server{Handler: handler, ReadTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 16 << 10}
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	if err := web.Shutdown(grace); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return web.Close()
}
