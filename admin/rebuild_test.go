package admin_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

type (
	itemAdded   struct{}
	itemRemoved struct{}
	basket      struct {
		Tenant string `db:"tenant" postrider:"tenant"`
		ID     string `db:"id" postrider:"stream"`
		Items  int64  `db:"items"`
	}
)

func (itemAdded) EventType() string   { return "item.added" }
func (itemRemoved) EventType() string { return "item.removed" }

func TestStatusSaysWhenARebuildIsNeededOrHasFailed(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		ops := must(admin.New(admin.Database{Store: store}))
		baskets := consumer.StreamTable[basket]("baskets", "order")
		add := baskets.Project(func(b *basket, _ outbox.Message, _ itemAdded) error { b.Items++; return nil })
		remove := baskets.Project(func(b *basket, _ outbox.Message, _ itemRemoved) error { b.Items--; return nil })
		build := func(revision int, handlers ...consumer.Handler) *consumer.Consumer {
			c := must(consumer.New(store, consumer.Config{Name: "baskets", Revision: revision, Handlers: handlers, Archive: store, Logger: quiet}))
			require.NoError(t, c.Migrate(t.Context()))
			return c
		}
		run := func(c *consumer.Consumer) (stop func()) {
			return testdb.Background(t, func(ctx context.Context) error { return c.Run(ctx) })
		}
		says := func(want string) {
			testdb.WaitFor(t, "status to say "+want, func() bool {
				var problems []string
				for _, p := range must(ops.Status(t.Context())).Problems(time.Hour) {
					if p.Kind == admin.RebuildProblem {
						problems = append(problems, p.Text)
					}
				}
				return strings.Join(problems, "; ") == want
			})
		}
		testdb.Append(t, store, order("1"), itemAdded{}, itemRemoved{})
		require.Nil(t, build(1, add, consumer.Ignore("item.removed")).Publish(t.Context(), testdb.ReadAll(t, store)))
		says("")

		stop := run(build(1, add, remove))
		says("consumer:baskets needs a rebuild: it now handles item.removed, which it used to ignore")
		must(ops.Rebuild(t.Context(), "baskets", consumer.RebuildOptions{Accept: true}))
		says("")
		must(ops.Rebuild(t.Context(), "baskets", consumer.RebuildOptions{Columns: []string{"colour"}}))
		says(`consumer:baskets cannot finish its rebuild: none of its tables has a column "colour"`)
		must(ops.Rebuild(t.Context(), "baskets", consumer.RebuildOptions{}))
		testdb.WaitFor(t, "the rebuild", func() bool { return must(ops.LatestRebuild(t.Context(), "baskets")).State == consumer.RebuildDone })
		stop()

		run(build(2, add, remove))
		says("consumer:baskets needs a rebuild: its rows are of revision 1 and its code is of revision 2")
		require.ErrorIs(t, ops.AcceptRebuild(t.Context(), "baskets"), admin.ErrNotFound)
	})
}
