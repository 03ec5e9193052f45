// Package cli is what the project's programs share: settings, logs, signals,
// exit statuses and output that is safe for a terminal.
//
// A program builds cobra commands with ordinary flags and RunE functions, and
// hands the root to [Main]. Every flag is then also a variable and a key of the
// configuration file, and RunE finds the result in the flag's own variable:
//
//	                    flag        variable             key
//	of the root         --db        POSTRIDER_DB         db
//	of "relay"          --to        POSTRIDER_RELAY_TO   relay.to
//	  also, if Service              POSTRIDER_TO         to
//
// Log with slog's default logger, and stop when the command's context ends.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// The exit statuses.
const (
	ExitFailed    = 1 // the work could not be done
	ExitUsage     = 2 // a bad command line or setting; nothing was done
	ExitUnhealthy = 3 // a check ran, and found a problem
	ExitNotFound  = 4 // what was named does not exist
)

type exitError struct {
	error
	status int
}

func (e exitError) Unwrap() error { return e.error }

// WithStatus makes err end the program with a status other than ExitFailed.
func WithStatus(status int, err error) error {
	if err == nil {
		return nil
	}
	return exitError{err, status}
}

// Usagef returns an error that ends the program with ExitUsage.
func Usagef(format string, args ...any) error {
	return WithStatus(ExitUsage, fmt.Errorf(format, args...))
}

// Main runs the program and exits. SIGINT or SIGTERM ends the command's
// context, and a second one ends the process at once.
func Main(root *cobra.Command) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	os.Exit(Run(ctx, root, os.Args[1:], os.Stdout, os.Stderr))
}

// Run runs a fresh tree of commands once, and returns the exit status. It adds
// --config, --log-level, --log-format and --version, and owns the root's
// PersistentPreRunE.
func Run(ctx context.Context, root *cobra.Command, args []string, stdout, stderr io.Writer) int {
	var level, format string
	flags := root.PersistentFlags()
	flags.String(configFlag, "", "YAML, TOML or JSON `file` of settings")
	addChoice(flags, &level, "log-level", "least level to log", "info", "debug", "warn", "error")
	addChoice(flags, &format, "log-format", "form of the logs on standard error", "text", "json")
	_ = root.MarkPersistentFlagFilename(configFlag, "yaml", "yml", "toml", "json")

	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Name() == cobra.ShellCompRequestCmd {
			return nil
		}
		strays, err := LoadSettings(cmd)
		slog.SetDefault(newLogger(stderr, level, format))
		// Not an error: Kubernetes sets such variables for a service named "postrider".
		for _, name := range strays {
			slog.Warn("this variable is not a setting, and is ignored", "variable", name)
		}
		return err
	}
	started := false
	walk(root, func(cmd *cobra.Command) {
		if run := cmd.RunE; run != nil {
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
				started = true
				return run(cmd, args)
			}
		} else if cmd.HasSubCommands() && cmd.HasParent() {
			// Left alone, cobra answers a mistyped subcommand with help and status 0.
			cmd.Args, cmd.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		}
	})
	root.SetFlagErrorFunc(flagError)
	root.Version = version()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.SetOut(stdout)
	root.SetErr(stderr)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	status := ExitFailed
	if marked, ok := errors.AsType[exitError](err); ok {
		status = marked.status
	} else if !started {
		status = ExitUsage
	} else if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	fmt.Fprintf(stderr, "%s: %s\n", root.Name(), Lines(Redact(strings.TrimSpace(err.Error()))))
	if status == ExitUsage {
		fmt.Fprintf(stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
	}
	return status
}

func walk(cmd *cobra.Command, visit func(*cobra.Command)) {
	visit(cmd)
	for _, child := range cmd.Commands() {
		walk(child, visit)
	}
}

func newLogger(w io.Writer, level, format string) *slog.Logger {
	var least slog.Level
	_ = least.UnmarshalText([]byte(level)) // addChoice has checked it
	options := &slog.HandlerOptions{Level: least, ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
		switch value := attr.Value.Any().(type) {
		case string:
			return slog.String(attr.Key, Redact(value))
		case error:
			return slog.String(attr.Key, Redact(value.Error()))
		}
		return attr
	}}
	if format == "json" {
		return slog.New(slog.NewJSONHandler(jsonEscaper{w}, options))
	}
	return slog.New(slog.NewTextHandler(w, options))
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version + " " + info.GoVersion
	}
	return "(devel)"
}
