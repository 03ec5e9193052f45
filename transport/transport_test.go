package transport_test

import (
	"fmt"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/transport"
)

func TestEachSchemeOpensWithNoServer(t *testing.T) {
	port, err := testdb.FreePort()
	require.NoError(t, err)
	for scheme, name := range map[string]string{
		"postgres": "sqltopic", "PostgreSQL": "sqltopic", "kafka": "kafka", "nats": "nats", "amqp": "rabbitmq", "amqps": "rabbitmq",
		"redis": "redis", "REDISS": "redis", "http": "webhook", "https": "webhook",
	} {
		address := fmt.Sprintf(" %s://user:hidden@127.0.0.1:%d\r\n", scheme, port)
		sink, err := transport.OpenSink(address, slog.New(slog.DiscardHandler))
		require.NoError(t, err, scheme)
		assert.Equal(t, "*"+name+".Sink", fmt.Sprintf("%T", sink))
		assert.NoError(t, sink.Close())

		source, err := transport.OpenSource(address, "group", []string{"ticket"}, nil)
		if name == "webhook" {
			assert.ErrorContains(t, err, "a source is")
			continue
		}
		require.NoError(t, err, scheme)
		assert.NotNil(t, source)
		_, err = transport.OpenSource(address, "", []string{"ticket"}, nil)
		assert.ErrorContains(t, err, name+": the Group")
		_, err = transport.OpenSource(address, "group", nil, nil)
		assert.ErrorContains(t, err, "Topics")
	}
}

func TestABadURLIsRefusedAndNotRepeated(t *testing.T) {
	bad := []string{"", "user:hidden@127.0.0.1", "mqtt://user:hidden@127.0.0.1", "sqlite:hidden.db", "stdout://hidden", "redis://127.0.0.1/hidden"}
	for _, scheme := range []string{"postgres", "kafka", "nats", "amqp", "redis", "https"} {
		bad = append(bad, scheme, scheme+"://user:hidden%zz@127.0.0.1", scheme+"://user:hidden/x@127.0.0.1")
	}
	for _, address := range bad {
		sink, sinkErr := transport.OpenSink(address, nil)
		source, sourceErr := transport.OpenSource(address, "group", []string{"ticket"}, nil)
		assert.True(t, sink == nil && source == nil, address)
		for _, err := range []error{sinkErr, sourceErr} {
			require.Error(t, err, address)
			assert.NotContains(t, err.Error(), "hidden")
		}
	}
}
