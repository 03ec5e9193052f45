package main

import (
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
)

func addPageFlags(flags *pflag.FlagSet, page *admin.Page) {
	flags.IntVar(&page.Limit, "limit", 100, "most rows to print")
	flags.IntVar(&page.Offset, "offset", 0, "rows to pass over first")
}

func addReasonFlag(cmd *cobra.Command, reason *string) {
	cmd.Flags().StringVar(reason, "reason", "", "why, for the record (required)")
	_ = cmd.MarkFlagRequired("reason")
}

// refuseEmpty keeps a script's unset variable from widening what a command takes.
func refuseEmpty(cmd *cobra.Command, args []string) (err error) {
	if slices.Contains(args, "") {
		err = cli.Usagef("an argument is empty")
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		list, isList := flag.Value.(pflag.SliceValue)
		if flag.Changed && (flag.Value.String() == "" || isList && len(list.GetSlice()) == 0) {
			err = cli.Usagef("--%s is empty", flag.Name)
		}
	})
	return err
}

func parseStreams(args []string) ([]outbox.Stream, error) {
	streams := make([]outbox.Stream, len(args))
	for i, arg := range args {
		var err error
		if streams[i], err = outbox.ParseStream(arg); err != nil {
			return nil, cli.WithStatus(cli.ExitUsage, err)
		}
	}
	return streams, nil
}
