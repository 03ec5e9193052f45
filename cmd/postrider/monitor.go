package main

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"
	"go.opentelemetry.io/otel"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/telemetry/export"
)

// monitor adds the health checks and metrics to mux and serves it on an address, unless that is empty.
func (a *app) monitor(address string, mux *http.ServeMux, ready func() error) (stop func(), err error) {
	if address == "" {
		return func() {}, nil
	}
	metrics, stopObserving, err := a.metrics()
	if err != nil {
		return nil, err
	}
	mux.Handle("GET /metrics", metrics)
	// A restart mends no outage, so a process that answers is healthy.
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, cli.Lines(cli.Redact(err.Error())), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	listener, err := net.Listen("tcp", address)
	if err != nil {
		stopObserving()
		return nil, cli.Usagef("listen: %w", err)
	}
	slog.Info("serving health checks and metrics", "address", listener.Addr().String())
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	go func() { _ = server.Serve(listener) }()
	return func() {
		_ = server.Close()
		stopObserving()
	}, nil
}

// metrics returns the Prometheus endpoint. Its gauges use pools of their own,
// so that a scrape never waits for the relay, nor the relay for a scrape.
func (a *app) metrics() (endpoint http.Handler, stop func(), err error) {
	if endpoint, err = export.Metrics(); err != nil {
		return nil, nil, err
	}
	ops, closeAll, err := a.openAdmin()
	if err != nil {
		return nil, nil, err
	}
	if _, err := ops.Observe(otel.GetMeterProvider()); err != nil {
		closeAll()
		return nil, nil, err
	}
	return endpoint, closeAll, nil
}

func probeCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "probe URL",
		Short:   "Exit with 0 if a URL answers 200, as a container's health check",
		Example: "  postrider probe http://127.0.0.1:9464/readyz",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request, err := http.NewRequestWithContext(cmd.Context(), http.MethodGet, args[0], nil)
			if err != nil {
				return cli.WithStatus(cli.ExitUsage, err)
			}
			response, err := (&http.Client{Timeout: 5 * time.Second}).Do(request)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			if response.StatusCode != http.StatusOK {
				return fmt.Errorf("the answer was %s", response.Status) // Docker reserves statuses above 1
			}
			return nil
		},
	}
}
