package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
)

func tailCommand(a *app) *cobra.Command {
	var filter admin.TailFilter
	var limit, printed uint
	enough := errors.New("the limit is reached")
	cmd := &cobra.Command{
		Use:   "tail",
		Short: "Print messages as they commit",
		Example: `  postrider tail --tenants acme --types ticket.closed.v1
  postrider tail --from 1 --limit 10 --json`,
		Args: cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			err := ops.Tail(cmd.Context(), filter, func(batch []outbox.Message) (err error) {
				var out bytes.Buffer
				for _, m := range batch {
					if a.json {
						err = cli.PrintJSON(&out, m)
					} else {
						fmt.Fprintln(&out, cli.Text(fmt.Sprintf("%8d  %s  %s  %-24s  v%-3d  %-24s  %s",
							m.Position, timestamp(m.OccurredAt), m.ID, m.Stream, m.Version, m.Type, brief(string(m.Payload)))))
					}
					if printed++; err == nil && printed == limit {
						err = enough
					}
					if err != nil {
						break
					}
				}
				_, unwritten := out.WriteTo(cmd.OutOrStdout())
				return cmp.Or(unwritten, err)
			})
			if errors.Is(err, enough) {
				return nil
			}
			return err
		}),
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&filter.Streams.Tenants, "tenants", nil, "only these tenants' messages")
	flags.StringSliceVar(&filter.Streams.StreamTypes, "stream-types", nil, "only those of streams of these types")
	flags.StringVar(&filter.Stream, "stream", "", "only those of this `TENANT/TYPE/ID`")
	flags.StringSliceVar(&filter.Types, "types", nil, "only these event types")
	flags.StringSliceVar(&filter.Topics, "topics", nil, "only these topics")
	flags.Int64Var(&filter.From, "from", 0, "start at this `position` (default: now)")
	flags.UintVar(&limit, "limit", 0, "exit after this many messages")
	return cmd
}
