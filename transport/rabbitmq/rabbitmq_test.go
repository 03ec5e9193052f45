package rabbitmq_test

import (
	"context"
	"errors"
	"math"
	"os/exec"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/rabbitmq"
)

func TestMain(m *testing.M) {
	testdb.ExamplesNeed(exec.LookPath("rabbitmq-server"))
	m.Run()
}

var transport = transporttest.Transport{
	Server:      func(t *testing.T) transporttest.Server { return testbroker.Get(t, testbroker.RabbitMQ) },
	Sink:        func(url string) (outbox.Sink, error) { return rabbitmq.NewSink(url) },
	Forgets:     true,
	SizeSetting: "max_message_size",
	Source: func(url, group string, topics []string) (outbox.Source, error) {
		return rabbitmq.NewSource(url, rabbitmq.SourceConfig{Group: group, Topics: topics})
	},
}

func TestConformance(t *testing.T) { transporttest.Run(t, transport) }

func TestTLSAndAuthentication(t *testing.T) {
	secure := testbroker.SecureURL(t, testbroker.RabbitMQ)
	secure.Scheme = "amqps"
	transporttest.RunSecure(t, transport, secure)
}

func TestWaitsForAQueue(t *testing.T) {
	for _, parameters := range []string{"", "?create=false", "?exchange=events", "?exchange=amq.default"} {
		t.Run(parameters, func(t *testing.T) {
			url := testbroker.URL(t, testbroker.RabbitMQ) + parameters
			transporttest.RunMissingDestination(t, transport, url, func(topic string) *transporttest.Inbox {
				f := transport.On(t, strings.TrimSuffix(url, "?create=false"))
				f.Topic = topic
				return f.Receive()
			})
		})
	}
}

// manage returns a fixture, and a channel with which to look behind it.
func manage(t *testing.T, parameters string) (*transporttest.Fixture, *amqp.Channel) {
	url := testbroker.URL(t, testbroker.RabbitMQ)
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	channel, err := conn.Channel()
	require.NoError(t, err)
	return transport.On(t, url+parameters), channel
}

func TestEachMessageGetsItsOwnOutcome(t *testing.T) {
	f, channel := manage(t, "")
	full := f.Topic + "-full"
	require.NoError(t, channel.ExchangeDeclare(full, "direct", false, true, false, false, nil))
	_, err := channel.QueueDeclare(full, false, true, false, false, amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
	require.NoError(t, errors.Join(err, channel.QueueBind(full, "", full, false, nil)))
	inbox, sink := f.Receive(), f.Sink()
	transporttest.Send(t, sink, f.Message("first", 1))

	batch := f.Messages("s", 8)
	batch[1].Topic = f.Topic + "-unbound"
	batch[2].Topic = full
	batch[3].Topic = "amq.reserved"
	batch[4].Payload = make([]byte, 5<<20)
	batch[5].Topic = "two\nlines"
	batch[6].Headers = map[string]string{"huge": strings.Repeat("x", 200<<10)}
	results := sink.Publish(t.Context(), batch)
	require.Len(t, results, len(batch))
	transporttest.RequireOutage(t, 3, results[1:4])
	for i, cause := range map[int]string{1: "no queue is bound", 2: "may be full", 3: "ACCESS_REFUSED", 4: "max_message_size", 5: "line break", 6: "frame_max"} {
		assert.ErrorContains(t, results[i], cause)
		assert.Equal(t, i >= 4, outbox.IsPermanent(results[i]), cause)
	}
	assert.NoError(t, errors.Join(results[0], results[7]))
	assert.Subset(t, inbox.Wait(t, 3), []outbox.Message{batch[0], batch[7]})
}

func TestMakesAgainWhatWasDeleted(t *testing.T) {
	f, channel := manage(t, "")
	inbox, sink := f.Receive(), f.Sink()
	transporttest.Send(t, sink, f.Message("s", 1))
	inbox.Wait(t, 1)
	require.NoError(t, channel.ExchangeDelete(f.Topic, false, false))
	transporttest.RequireOutage(t, 1, sink.Publish(t.Context(), []outbox.Message{f.Message("s", 2)}))
	_, err := channel.QueueDelete("main_"+f.Topic, false, false, false)
	require.NoError(t, err)
	transporttest.Send(t, sink, f.Message("s", 2))
	inbox.Wait(t, 2)
}

func TestQueueTypes(t *testing.T) {
	for parameters, arguments := range map[string]amqp.Table{
		"":                    {amqp.QueueTypeArg: "quorum", "x-delivery-limit": int32(math.MaxInt32)},
		"?queue_type=classic": {amqp.QueueTypeArg: "classic"},
	} {
		f, channel := manage(t, parameters)
		inbox, batch := f.Receive(), f.Messages("s", 20)
		transporttest.Send(t, f.Sink(), batch...)
		assert.ElementsMatch(t, batch, inbox.Wait(t, len(batch)))
		_, err := channel.QueueDeclare("main_"+f.Topic, true, false, false, false, arguments)
		assert.NoError(t, err, "the broker refuses this for a queue with other settings")
	}
}

func TestReadsABacklogLargerThanItsBuffer(t *testing.T) {
	f, _ := manage(t, "")
	inbox, release, batch := &transporttest.Inbox{}, make(chan struct{}), f.Messages("s", 60)
	for i := range batch {
		batch[i].Payload = make([]byte, 900<<10)
	}
	f.Subscribe("main", outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		select {
		case <-release:
		case <-ctx.Done():
		}
		return inbox.Publish(ctx, batch)
	}))
	transporttest.Send(t, f.Sink(), batch...)
	close(release)
	inbox.Wait(t, len(batch))
}

func TestRefusesBadSettings(t *testing.T) {
	_, err := transport.Sink("amqp://h/?cacertfile=ca.pem")
	assert.ErrorContains(t, err, `unknown URL parameter "cacertfile"; amqp:// takes tls_ca`)
	_, err = transport.Source("amqp://h/?exchange=amq.default", "g", []string{"a", "b"})
	assert.ErrorContains(t, err, "reads only one")
}
