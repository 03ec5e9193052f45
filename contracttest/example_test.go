package contracttest_test

import (
	"context"
	"testing"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testfail"
	"github.com/postrider/postrider/outbox"
)

// The producer's event and command.
type OrderPlaced struct {
	OrderID string `json:"order_id"`
	Cents   int64  `json:"cents"`
}

func (OrderPlaced) EventType() string { return "order.placed.v1" }

func PlaceOrder(ctx context.Context, store *outbox.Store, id string, cents int64) error {
	tx, err := store.DB().BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if _, err := store.Append(ctx, tx, outbox.Stream{Type: "order", ID: id}, outbox.NewStream, OrderPlaced{id, cents}); err != nil {
		return err
	}
	return tx.Commit()
}

// The consumer's own view of the event, and its projection.
type billable struct {
	Cents int64 `json:"cents"`
}

func (billable) EventType() string { return "order.placed.v1" }

type invoice struct {
	OrderID string `db:"order_id" postrider:"stream"`
	Cents   int64  `db:"cents"`
}

var billingHandlers = []consumer.Handler{
	consumer.StreamTable[invoice]("invoices", "order").Project(func(row *invoice, _ outbox.Message, e billable) error {
		row.Cents = e.Cents
		return nil
	}),
}

func TestContractOrdersToBilling(t *testing.T) {
	store := contracttest.NewStore(t)

	// Run the real command, and take what it committed.
	messages := contracttest.Capture(t, store, func() error {
		return PlaceOrder(t.Context(), store, "17", 250)
	})
	contracttest.Expect(t, messages, "order.placed.v1")

	// The consumer's own types must bind those bytes.
	contracttest.Bind(t, messages, billingHandlers...)

	// No order, repeat, failure or clock may change its rows.
	contracttest.Matrix{
		NewConsumer: func(_ context.Context, store *outbox.Store) (*consumer.Consumer, error) {
			return consumer.New(store, consumer.Config{Name: "billing", Handlers: billingHandlers})
		},
	}.Run(t, messages)
}

// In a test, t is its *testing.T. Here it prints the failures.
func ExampleBind() {
	testfail.Print(func(t testing.TB) {
		store := contracttest.NewStore(t)
		messages := contracttest.Capture(t, store, func() error { return PlaceOrder(t.Context(), store, "17", 250) })
		contracttest.Expect(t, messages, "order.placed.v1")
		contracttest.Bind(t, messages, billingHandlers...)

		messages[0].Payload = []byte(`{"order_id":"17","cents":"250"}`) // as if the producer had changed
		contracttest.Bind(t, messages, billingHandlers...)
	})
	// Output:
	// contracttest: the events do not fit the consumer:
	//   - event "order.placed.v1" (version 1 of "/order/17"): field "cents": expected an integer (int64), got a string: "250"
}

// The producer's side of a contract between two repositories.
func ExampleSatisfy() {
	testfail.Print(func(t testing.TB) {
		store := contracttest.NewStore(t)
		messages := contracttest.Capture(t, store, func() error { return PlaceOrder(t.Context(), store, "17", 250) })
		contracttest.RecordSamples(t, "testdata/events.json", messages)
		contracttest.Satisfy(t, "testdata/consumers/*.json", messages)

		messages[0].Topic = "sales" // as if the producer had changed
		contracttest.Satisfy(t, "testdata/consumers/*.json", messages)
	})
	// Output:
	// contracttest: the events would break billing (testdata/consumers/billing.json):
	//   - event "order.placed.v1" (version 1 of "/order/17"): expected a topic among ["order"], got "sales": the consumer would never receive it
}

// The consumer's side of a contract between two repositories.
func ExampleRequirements() {
	testfail.Print(func(t testing.TB) {
		needs := contracttest.Requirements{Consumer: "billing", Topics: []string{"order"}, Handlers: billingHandlers}
		needs.Record(t, "testdata/consumers/billing.json")
		needs.Bind(t, contracttest.Samples(t, "testdata/events.json"))

		needs.Handlers = []consumer.Handler{consumer.Ignore("order.shipped.v1")} // as if the consumer had changed
		needs.Bind(t, contracttest.Samples(t, "testdata/events.json"))
	})
	// Output:
	// contracttest: the events do not fit billing:
	//   - event "order.placed.v1" (version 1 of "/order/17"): it is neither handled nor ignored, so the consumer would hold its stream
}
