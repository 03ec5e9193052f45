package contracttest_test

import (
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/apipb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/typepb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/testfail"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/outbox/protobuf"
)

// everyDirection wants one verdict, want or "" to pass, within a repository, in
// the consumer's and in the producer's.
func everyDirection(t *testing.T, needs contracttest.Requirements, messages []outbox.Message, want string) {
	t.Helper()
	samples, requires := filepath.Join(t.TempDir(), "events.json"), filepath.Join(t.TempDir(), "billing.json")
	updating(t, func(t testing.TB) {
		contracttest.RecordSamples(t, samples, messages)
		needs.Record(t, requires)
	})
	contracttest.RecordSamples(t, samples, messages)
	needs.Record(t, requires)
	for _, check := range []func(testing.TB){
		func(t testing.TB) { needs.Bind(t, messages) },
		func(t testing.TB) { needs.Bind(t, contracttest.Samples(t, samples)) },
		func(t testing.TB) { contracttest.Satisfy(t, requires, messages) },
	} {
		if want == "" {
			check(t)
		} else {
			fails(t, check, "billing", want)
		}
	}
}

func TestContractATombstoneNeedsNoHandler(t *testing.T) {
	store := contracttest.NewStore(t)
	messages := contracttest.Capture(t, store, func() error {
		testdb.Append(t, store, order("7"), paid{"card"})
		testdb.Append(t, store, order("8"), paid{"cash"})
		_, err := archive.EraseStreams(t.Context(), store, []outbox.Stream{order("7")}, archive.EraseConfig{})
		return err
	})
	contracttest.Expect(t, messages, "order.paid", "order.paid", outbox.TombstoneType)
	needs := contracttest.Requirements{Consumer: "billing", Topics: []string{"order"}, Handlers: []consumer.Handler{handle[paid]()}}
	everyDirection(t, needs, messages, "")
}

func TestContractEffectsPassOverBaselines(t *testing.T) {
	messages := capture(t, outbox.Raw{Type: "order.stated", Payload: []byte("{}"), Baseline: true}, paid{"card"})
	effect := consumer.Effect(func(context.Context, string, outbox.Message, paid) error { return nil })
	everyDirection(t, contracttest.Requirements{Consumer: "billing", Handlers: []consumer.Handler{effect}}, messages, "")
	everyDirection(t, contracttest.Requirements{Consumer: "billing", Handlers: []consumer.Handler{handle[paid]()}}, messages, "neither handled nor ignored")
}

func TestContractRulesAgreeInEveryDirection(t *testing.T) {
	needs := contracttest.Requirements{Consumer: "billing", Topics: []string{"order"},
		Handlers: []consumer.Handler{handle[placed](), handle[paid](), consumer.Ignore("order.noted")}}
	changed := func(old, with string) []outbox.Event {
		return []outbox.Event{raw("order.placed", strings.Replace(placedJSON, old, with, 1)), paid{"card"}}
	}
	good := changed("", "")
	for want, events := range map[string][]outbox.Event{
		"": append(changed(`{`, `{"added":1,`), raw("order.noted", "{}")),
		`"order.placed" (version 1 of "acme/order/7"): field "cents": expected an integer (int32), got nothing`: changed("cents", "amount"),
		`got "Cents", which matches only by letter case`:                                                        changed("cents", "Cents"),
		`field "cents": expected an integer (int32), got a string: "250"`:                                       changed("250", `"250"`),
		`field "cents": expected an integer (int32), got null`:                                                  changed("250", "null"),
		`got an integer out of its range: 5000000000`:                                                           changed("250", "5000000000"),
		`got a placeholder id: "0"`:                                                                             changed(`"7"`, `"0"`),
		`expected one of card, cash, got a value outside that set: "iou"`:                                       {good[0], paid{"iou"}},
		`there is a handler for "order.paid", but no such event was appended`:                                   good[:1],
		`"order.lost" (version 3 of "acme/order/7"): it is neither handled nor ignored`:                         {good[0], good[1], raw("order.lost", "{}")},
		`expected a topic among ["order"], got "notes"`:                                                         {good[0], good[1], outbox.Raw{Type: "order.noted", Topic: "notes"}},
		`expected JSON, got the content type "text/csv"`:                                                        {good[0], outbox.Raw{Type: "order.paid", ContentType: "text/csv"}},
	} {
		everyDirection(t, needs, capture(t, events...), want)
	}

	needs.Ungated = true
	everyDirection(t, needs, capture(t, good[0], good[1], outbox.Raw{Type: "other", Topic: "other"}), "")
}

type connected struct{ Addr netip.Addr }

func (connected) EventType() string { return "connected" }

func TestContractBindAsksTypesThatDecodeThemselves(t *testing.T) {
	messages := capture(t, raw("connected", `{"Addr":"nowhere"}`))
	fails(t, func(t testing.TB) { contracttest.Bind(t, messages, handle[connected]()) }, `field "Addr"`, "nowhere")
}

// named lets two generated messages stand for two versions of one event.
type named[M proto.Message] struct{ protobuf.Event[M] }

func (named[M]) EventType() string { return "measured" }

func protobufCase[Read, Sent proto.Message](t *testing.T, sent Sent, want string) {
	needs := contracttest.Requirements{Consumer: "billing", Handlers: []consumer.Handler{handle[named[Read]]()}}
	everyDirection(t, needs, capture(t, named[Sent]{protobuf.New(sent)}), want)
}

func TestContractProtobufGoesByNumberAndType(t *testing.T) {
	protobufCase[*timestamppb.Timestamp](t, &durationpb.Duration{Seconds: 1}, "")
	protobufCase[*wrapperspb.Int64Value](t, &timestamppb.Timestamp{Seconds: 1, Nanos: 2}, "") // renamed, and one added
	protobufCase[*typepb.Type](t, &typepb.Type{Fields: []*typepb.Field{{Name: "a"}}}, "")
	protobufCase[*timestamppb.Timestamp](t, wrapperspb.Int64(1), `field "nanos": expected number 2 to be int32, got nothing`)
	protobufCase[*wrapperspb.Int64Value](t, wrapperspb.UInt64(1), `field "value": expected number 1 to be int64, got uint64`)
	protobufCase[*wrapperspb.Int64Value](t, wrapperspb.String(""), `expected number 1 to be int64, got string`)
	protobufCase[*apipb.Api](t, &typepb.Type{}, `field "methods.name": expected number 1 to be string, got enum kind`)
}

func TestContractRequirementFiles(t *testing.T) {
	path := filepath.Join(t.TempDir(), "billing.json")
	needs := contracttest.Requirements{Consumer: "billing", Handlers: []consumer.Handler{handle[paid]()}}
	messages := capture(t, paid{"card"})
	satisfy := func(t testing.TB) { contracttest.Satisfy(t, path, messages) }
	fails(t, satisfy, "no file matches")
	updating(t, func(t testing.TB) { needs.Record(t, path) })

	needs.Handlers = append(needs.Handlers, handle[placed]())
	fails(t, func(t testing.TB) { needs.Record(t, path) }, `field "cents" of "order.placed"`, "is new")

	data, err := os.ReadFile(path)
	require.NoError(t, err)
	good := string(data)
	for text, want := range map[string]string{
		"\ufeff" + strings.ReplaceAll(good, "\n", "\r\n\r\n"): "",
		strings.Replace(good, "one_of", "oneof", 1):           `"oneof"`,
		strings.Replace(good, `"string"`, `"str"`, 1):         `field "method": unknown type "str"`,
		strings.Replace(good, "\n", "\n<<<<<<< HEAD\n", 1):    "line 2",
		`{"handles":[null]}`:                                  "handler 1 has no event type",
		strings.Replace(good, `"method"`, `""`, 1):            "field 1 has no name",
		`{}`: "handles and ignores nothing",
	} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		failure := testfail.Of(t, satisfy)
		require.Contains(t, failure, want)
		require.Equal(t, want == "", failure == "")
	}
}
