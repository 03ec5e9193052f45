//go:build unix

package faults

import (
	"context"
	"net"
	"os/exec"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
)

var building sync.Mutex

// startBroker runs NATS as a process, since an embedded one could not be killed
// or frozen. It returns its URL.
func (s *system) startBroker() string {
	building.Lock()
	output, err := exec.Command("go", "build", "-buildvcs=false", "-o", e2e.Binary(s.t, "nats-server"), "github.com/nats-io/nats-server/v2").CombinedOutput()
	building.Unlock()
	require.NoError(s.t, err, "%s", output)

	address := e2e.FreeAddress(s.t)
	host, port, _ := net.SplitHostPort(address)
	s.broker = &member{name: "the broker",
		Process: e2e.Start(s.t, nil, "nats-server", "--jetstream", "--addr", host, "--port", port, "--store_dir", s.t.TempDir())}
	conn, err := nats.Connect(address, nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.ReconnectWait(50*time.Millisecond))
	require.NoError(s.t, err)
	s.t.Cleanup(conn.Close)
	s.broker.WaitUntil("a connection", conn.IsConnected)
	s.js, err = jetstream.New(conn, jetstream.WithDefaultTimeout(patience))
	require.NoError(s.t, err)
	s.createStream()
	return "nats://" + address
}

// createStream asks for the least deduplication, so that a relay's repeats reach reporting.
func (s *system) createStream() {
	_, err := s.js.CreateStream(s.t.Context(), jetstream.StreamConfig{Name: "ticket", Duplicates: 100 * time.Millisecond})
	require.NoError(s.t, err)
}

func (s *system) createGroup() jetstream.Consumer {
	group, err := s.stream().CreateOrUpdateConsumer(s.t.Context(), s.group)
	require.NoError(s.t, err)
	return group
}

func (s *system) stream() jetstream.Stream {
	stream, err := s.js.Stream(s.t.Context(), "ticket")
	require.NoError(s.t, err)
	return stream
}

// unacknowledged counts the messages that reporting has yet to take or to answer for.
func (s *system) unacknowledged() int {
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Second) // a request can be lost in a restart
	defer cancel()
	group, err := s.js.Consumer(ctx, "ticket", s.group.Durable)
	if err != nil {
		return -1
	}
	return int(group.CachedInfo().NumPending) + group.CachedInfo().NumAckPending
}
