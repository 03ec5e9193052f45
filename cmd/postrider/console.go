package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/admin/console"
	"github.com/postrider/postrider/internal/cli"
)

const (
	consoleAddress = "127.0.0.1:8090"
	// strongToken is the least length of a token that other machines may guess at.
	strongToken = 16
)

func consoleCommand(a *app) *cobra.Command {
	var address string
	var config console.Config
	cmd := &cobra.Command{
		Use:   "console",
		Short: "Serve the web console",
		Long: `Serve the web console.

Every request needs the token, POSTRIDER_CONSOLE_TOKEN. If none is set, it makes one and
prints a link with it. It speaks plain HTTP, so put TLS in front before leaving loopback.`,
		Args: cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			wanted, err := net.ResolveTCPAddr("tcp", cmp.Or(address, consoleAddress)) // "" would mean every interface
			if err != nil {
				return cli.Usagef("listen: %w", err)
			}
			if config.Token != "" && len(config.Token) < strongToken && !wanted.IP.IsLoopback() {
				return cli.Usagef("token: beyond loopback, it needs at least %d characters", strongToken)
			}
			listener, err := net.ListenTCP("tcp", wanted)
			if err != nil {
				return cli.Usagef("listen: %w", err)
			}
			defer listener.Close()
			at := *listener.Addr().(*net.TCPAddr)
			if at.IP.IsUnspecified() {
				at.IP = net.IPv4(127, 0, 0, 1)
			}
			link := "http://" + at.String() + "/"
			if config.Token == "" {
				config.Token = rand.Text()
				link += "?token=" + config.Token
			}
			config.TokenActor = cmp.Or(a.operator, "console")
			handler, err := console.New(ops, config)
			if err != nil {
				return cli.WithStatus(cli.ExitUsage, err)
			}
			if err := a.report(cmd, map[string]string{"url": link}, "The console is at %s", link); err != nil {
				return err
			}
			server := &http.Server{Handler: handler, ReadTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
			// An action is a transaction, so there is nothing to finish.
			defer context.AfterFunc(cmd.Context(), func() { _ = server.Close() })()
			if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
				return fmt.Errorf("serving the console: %w", err)
			}
			return nil
		}),
	}
	cmd.Flags().StringVar(&address, "listen", consoleAddress, "`address` to listen on")
	cmd.Flags().StringVar(&config.Token, "token", "", "the `token` that every request needs; prefer its variable to this flag (default: a new one)")
	cmd.Flags().BoolVar(&config.ReadOnly, "read-only", false, "refuse every action")
	return cli.Service(cmd)
}
