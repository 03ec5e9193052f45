package main

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/common/model"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

// retentionFlags declares the settings that prune and relay share.
func retentionFlags(flags *pflag.FlagSet, prefix string) *archive.Retention {
	var r archive.Retention
	// Unlike time.Duration, Prometheus's kind has days.
	flags.VarPF((*model.Duration)(&r.OlderThan), prefix+"older-than", "",
		"delete messages stored longer ago than this, such as 90d, where a baseline or snapshot covers them").DefValue = ""
	flags.StringSliceVar(&r.DeliveryOnly, prefix+"delivery-only", nil, "stream `types` that nothing is loaded or rebuilt from, whose messages need no cover")
	flags.BoolVar(&r.Unordered, prefix+"unordered", false, "also delete messages that have no stream")
	return &r
}

func pruneCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prune --older-than AGE",
		Short: "Delete old history that nothing needs",
		Long: `Delete old messages that a later baseline or snapshot covers, in small batches.
It never deletes what a route has yet to send, and versions go on as before.`,
		Example: `  postrider prune --older-than 90d --dry-run
  postrider prune --older-than 7d --delivery-only notification --unordered`,
		Args: cobra.NoArgs,
	}
	retention := retentionFlags(cmd.Flags(), "")
	cmd.Flags().BoolVar(&retention.DryRun, "dry-run", false, "count, and delete nothing")
	cmd.RunE = a.withStore(func(cmd *cobra.Command, _ []string, store *outbox.Store) error {
		if retention.OlderThan <= 0 {
			return cli.Usagef("give --older-than, such as 90d")
		}
		done, err := archive.Prune(cmd.Context(), store, *retention)
		verb, note := "Would delete", ""
		if !retention.DryRun {
			if verb = "Deleted"; done.Messages > 0 {
				err = errors.Join(err, a.recordHistory(cmd, store,
					admin.Action{Verb: "prune", Target: "older than " + retention.OlderThan.String(), Count: done.Messages}))
			}
		}
		if err != nil {
			return err
		}
		if done.HeldBackBy != "" {
			note = fmt.Sprintf(" Route %s has yet to send others.", done.HeldBackBy)
		} else if done.Messages == 0 {
			note = " An old message stays unless a later baseline or snapshot covers it, or --delivery-only or --unordered does."
		}
		return a.report(cmd, done, "%s %s (%s).%s", verb, count(done.Messages, "message"), humanize.IBytes(uint64(done.Bytes)), note)
	})
	return cmd
}
