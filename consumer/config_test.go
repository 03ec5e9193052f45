package consumer_test

import (
	"context"
	"database/sql/driver"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

type writeOnly struct{}

func (writeOnly) Value() (driver.Value, error) { return "", nil }

func into[Row any]() consumer.Handler {
	return consumer.StreamTable[Row]("t", "page").Project(func(*Row, outbox.Message, typed) error { return nil })
}

func TestNewNamesWhatIsWrong(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	effect := consumer.Effect(func(context.Context, string, outbox.Message, typed) error { return nil })
	with := func(handlers ...consumer.Handler) consumer.Config {
		return consumer.Config{Name: "n", Handlers: handlers}
	}
	pages := []consumer.Handler{projectPages()}
	type keyed struct {
		ID string `db:"id" postrider:"stream"`
	}
	for says, config := range map[string]consumer.Config{
		"no Handlers":                 {Name: "n"},
		"the Name":                    {Name: "a b", Handlers: pages},
		"MaxAttempts is negative":     {Name: "n", Handlers: pages, MaxAttempts: -1},
		"MinBackoff is above":         {Name: "n", Handlers: pages, MinBackoff: time.Hour, MaxBackoff: time.Second},
		"Start would do nothing":      {Name: "n", Handlers: pages, Start: consumer.FromNow()},
		"sees no gaps":                {Name: "n", Handlers: pages, Ungated: true, Archive: store},
		"Start must say":              with(effect),
		"two effects":                 with(effect, effect),
		"mixes effects":               with(projectPages(), consumer.Effect(func(context.Context, string, outbox.Message, copied) error { return nil })),
		"both handled and ignored":    with(projectPages(), consumer.Ignore("page.typed")),
		"declared twice":              with(projectPages(), projectPages()),
		"names no event type":         with(consumer.HandleRaw("", nil)),
		"by value":                    with(consumer.Handle(func(context.Context, *consumer.Tx, outbox.Message, *typed) error { return nil })),
		"which has no handler":        with(pagesTable().OpensWith("page.copied").Project(addText)),
		`no column "name" to index`:   with(pagesTable().WithIndex("name").Project(addText)),
		"needs ProjectShared":         with(consumer.SharedTable[letterCount]("t").Project(func(*letterCount, outbox.Message, typed) error { return nil })),
		"a struct as its row":         with(into[int]()),
		`tag one field`:               with(into[letterCount]()),
		"field Name must be exported": with(into[struct{ Name string }]()),
		`two fields are tagged db:"id"`: with(into[struct {
			keyed
			Other string `db:"id"`
		}]()),
		"no Scan": with(into[struct {
			Value writeOnly `db:"value"`
		}]()),
	} {
		_, err := consumer.New(store, config)
		require.ErrorContains(t, err, says)
	}
}
