package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

func rebuildCommand(a *app) *cobra.Command {
	var options consumer.RebuildOptions
	start := startRebuildCommand(a, &options, "start CONSUMER", "Fold history into a shadow, compare it with the live rows, and cut over")
	start.Flags().BoolVar(&options.Accept, "accept", false, "cut over whatever the differences are")
	accept := &cobra.Command{
		Use: "accept CONSUMER", Short: "Cut over in spite of the differences shown", Args: cobra.ExactArgs(1), ValidArgsFunction: a.completeOwners(false),
		RunE: a.withAdmin(func(cmd *cobra.Command, args []string, ops *admin.Admin) error {
			if err := ops.AcceptRebuild(cmd.Context(), args[0]); err != nil {
				return err
			}
			return followRebuild(a, cmd, ops, args[0])
		}),
	}
	show := &cobra.Command{
		Use: "show CONSUMER", Short: "Follow the latest rebuild to its end, and show its comparison", Args: cobra.ExactArgs(1), ValidArgsFunction: a.completeOwners(false),
		RunE: a.withAdmin(func(cmd *cobra.Command, args []string, ops *admin.Admin) error {
			return followRebuild(a, cmd, ops, args[0])
		}),
	}
	list := &cobra.Command{
		Use: "list", Short: "List projections, their revisions and their latest rebuilds", Args: cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			projections, err := ops.Projections(cmd.Context())
			if err != nil {
				return err
			}
			return printProjections(a, cmd, projections)
		}),
	}
	cancel := controlCommand(a, admin.ConsumerOwner, "cancel CONSUMER", "End a rebuild, and leave the live tables as they are", "no longer being rebuilt", 1,
		func(ctx context.Context, ops *admin.Admin, args []string) error {
			return ops.CancelRebuild(ctx, args[0])
		})

	cmd := &cobra.Command{Use: "rebuild", Short: "Rebuild a consumer's projections while it serves",
		Long: `Rebuild a consumer's projections while it serves.

The running consumer does the work, and goes on if this command is interrupted.
The exit status is 3 if differences have stopped the cutover.`}
	cmd.AddCommand(start, accept, cancel, show, list)
	return cmd
}

func reconcileCommand(a *app) *cobra.Command {
	var options consumer.RebuildOptions
	cmd := startRebuildCommand(a, &options, "reconcile CONSUMER", "Report the rows that differ from a fresh fold; exit with status 3 if any do")
	cmd.Flags().BoolVar(&options.Accept, "fix", false, "also correct them")
	start := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		options.CompareOnly = !options.Accept
		return start(cmd, args)
	}
	return cmd
}

func startRebuildCommand(a *app, options *consumer.RebuildOptions, use, short string) *cobra.Command {
	var stream string
	var detach bool
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(1), ValidArgsFunction: a.completeOwners(false),
		RunE: a.withAdmin(func(cmd *cobra.Command, args []string, ops *admin.Admin) (err error) {
			if err := refuseEmpty(cmd, args); err != nil {
				return err
			}
			if stream != "" {
				if options.Stream, err = outbox.ParseStream(stream); err != nil {
					return cli.Usagef("%v", err)
				}
			}
			rebuild, err := ops.Rebuild(cmd.Context(), args[0], *options)
			if err != nil {
				return err
			} else if detach {
				return a.report(cmd, rebuild, "Requested. Follow it with: postrider rebuild show %s", args[0])
			}
			return followRebuild(a, cmd, ops, args[0])
		}),
	}
	cmd.Flags().StringVar(&stream, "stream", "", "only this `TENANT/TYPE/ID`, which must feed no shared rows")
	cmd.Flags().StringSliceVar(&options.Columns, "column", nil, "compare the distribution of this column; may be repeated (default status)")
	cmd.Flags().IntVar(&options.Revision, "revision", 0, "fail unless the running build is of this revision")
	cmd.Flags().BoolVar(&detach, "detach", false, "return as soon as it is requested")
	return cmd
}

// stalledAfter ends the wait, so that a cron job does not hang on a dead consumer.
const stalledAfter = time.Minute

func followRebuild(a *app, cmd *cobra.Command, ops *admin.Admin, name string) error {
	rebuild, err := awaitRebuild(cmd, ops, name, term.IsTerminal(int(os.Stderr.Fd())))
	if err == nil {
		err = printRebuild(a, cmd, name, rebuild)
	}
	switch {
	case err != nil:
		return err
	case rebuild.State == consumer.RebuildFailed:
		return fmt.Errorf("the rebuild failed: %s", rebuild.Error)
	case rebuild.State == consumer.RebuildCancelled:
		return errors.New("the rebuild was cancelled")
	case rebuild.State == consumer.RebuildWaiting || rebuild.Options.CompareOnly && rebuild.Differences() > 0:
		return cli.WithStatus(cli.ExitUnhealthy, consumer.ErrDifferences)
	}
	return nil
}

func awaitRebuild(cmd *cobra.Command, ops *admin.Admin, name string, showBar bool) (consumer.Rebuild, error) {
	bar := progressbar.NewOptions64(1, progressbar.OptionSetWriter(cmd.ErrOrStderr()), progressbar.OptionSetVisibility(showBar),
		progressbar.OptionSetPredictTime(false), progressbar.OptionSetWidth(30))
	defer func() { _ = bar.Clear() }()
	var last consumer.Rebuild
	noteWaiting := sync.OnceFunc(func() {
		_ = bar.Clear()
		cmd.PrintErrf("Waiting for a process of %s to go on with the rebuild.\n", cli.Text(name))
	})
	for movedAt := time.Now(); ; {
		rebuild, err := ops.LatestRebuild(cmd.Context(), name)
		if err != nil || rebuild.State.Ended() || rebuild.State == consumer.RebuildWaiting && !rebuild.Options.Accept {
			return rebuild, err
		}
		if rebuild.Done != last.Done || rebuild.Error == "" && !rebuild.UpdatedAt.Equal(last.UpdatedAt) {
			movedAt = time.Now()
		} else if time.Since(movedAt) > stalledAfter {
			return rebuild, fmt.Errorf("the rebuild has not moved for %s, and stays %s until a process of revision %d can go on with it. %s",
				stalledAfter, rebuild.State, rebuild.Revision, rebuild.Error)
		} else if !rebuild.Working && time.Since(movedAt) > 3*time.Second {
			noteWaiting()
		}
		last = rebuild
		bar.ChangeMax64(rebuild.Total + 1) // a full bar would stop drawing
		bar.Describe(fmt.Sprintf("%d/%d %s", rebuild.Done, rebuild.Total, rebuildStage(rebuild)))
		_ = bar.Set64(rebuild.Done)
		if !retry.Sleep(cmd.Context(), 100*time.Millisecond) {
			return rebuild, fmt.Errorf("stopped following; the rebuild goes on until 'postrider rebuild cancel %s'", name)
		}
	}
}

func rebuildStage(r consumer.Rebuild) string {
	switch {
	case r.State == consumer.RebuildDone && r.Options.CompareOnly:
		return "only compared"
	case r.State != consumer.RebuildFolding || r.Rate == 0:
		return string(r.State)
	}
	return fmt.Sprintf("folding %.0f events/s, %s left", r.Rate, seconds(float64(r.Total-r.Done)/r.Rate))
}
