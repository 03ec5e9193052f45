package contracttest_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/testfail"
	"github.com/postrider/postrider/outbox"
)

func TestMain(m *testing.M) { testdb.Main(m) }

type placed struct {
	OrderID string    `json:"order_id"`
	Cents   int32     `json:"cents"`
	At      time.Time `json:"at"`
}

func (placed) EventType() string { return "order.placed" }

type paid struct {
	Method string `json:"method" postrider:"oneof=card|cash"`
}

func (paid) EventType() string { return "order.paid" }

const placedJSON = `{"order_id":"7","cents":250,"at":"2026-03-04T05:06:07Z"}`

func raw(eventType, payload string) outbox.Raw {
	return outbox.Raw{Type: eventType, Payload: []byte(payload)}
}

func order(id string) outbox.Stream { return outbox.Stream{Tenant: "acme", Type: "order", ID: id} }

// capture commits events to one stream of a new store.
func capture(t *testing.T, events ...outbox.Event) []outbox.Message {
	store := contracttest.NewStore(t)
	return contracttest.Capture(t, store, func() error {
		testdb.Append(t, store, order("7"), events...)
		return nil
	})
}

func handle[E outbox.Event]() consumer.Handler {
	return consumer.Handle(func(context.Context, *consumer.Tx, outbox.Message, E) error { return nil })
}

// fails wants test to fail with every one of the phrases.
func fails(t *testing.T, test func(testing.TB), phrases ...string) {
	t.Helper()
	failure := testfail.Of(t, test)
	for _, phrase := range phrases {
		require.Contains(t, failure, phrase)
	}
}

// updating runs record as a developer who asks for new files would.
func updating(t *testing.T, record func(testing.TB)) {
	t.Run("update", func(t *testing.T) {
		for _, variable := range contracttest.CIVariables {
			t.Setenv(variable, "")
		}
		t.Setenv(contracttest.UpdateVariable, "1")
		record(t)
	})
	t.Setenv(contracttest.UpdateVariable, "")
}
