package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// server is the settings and the HTTP plumbing that both services share.
type server struct {
	listen string
	tokens []string
	// tenants is keyed by a token's hash, so that the time a look-up takes tells nothing of the token.
	tenants map[[sha256.Size]byte]string
}

func (s *server) addFlags(flags *pflag.FlagSet, listen string) {
	flags.StringVar(&s.listen, "listen", listen, "`address` of the HTTP API")
	flags.StringSliceVar(&s.tokens, "tokens", nil, "bearer tokens, as `TENANT=TOKEN,…` (required)")
}

const tokenRule = "a token has 16 or more of A-Z, a-z, 0-9 and -._~+/="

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
			return cli.Usagef("tokens: entry %d must be a tenant, \"=\" and a token; a tenant has up to 60 letters, digits and -._, and %s", i+1, tokenRule)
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
		apis[hash] = api(tenant)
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

func (s *server) serve(ctx context.Context, handler http.Handler) error {
	listener, err := net.Listen("tcp", s.listen)
	if err != nil {
		return err
	}
	slog.Info("listening", "address", listener.Addr().String())
	return serveOn(ctx, listener, handler)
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
