package testbroker

import (
	"context"
	"net"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// A Proxy forwards TCP connections until it is told to fail like a network.
type Proxy struct {
	// URL is the server's URL with the proxy's address in it.
	URL string

	listener net.Listener
	mu       sync.Mutex
	era      *era
	dropped  atomic.Int64
}

// An era is the connections that were opened since the last Heal.
type era struct {
	dropRequests, dropReplies atomic.Bool
	ctx                       context.Context
	cut                       context.CancelFunc
}

// NewProxy listens in front of the server at serverURL until the test ends.
// For a [Server], use [Server.Proxy].
func NewProxy(t testing.TB, serverURL string) *Proxy {
	t.Helper()
	parsed, err := url.Parse(serverURL)
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	target := parsed.Host
	parsed.Host = listener.Addr().String()
	p := &Proxy{URL: parsed.String(), listener: listener}
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(func() {
		_ = listener.Close()
		cancel()
	})
	p.Heal()
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go p.serve(ctx, client, target)
		}
	}()
	return p
}

func (p *Proxy) serve(ctx context.Context, client net.Conn, target string) {
	era := p.current()
	server, err := net.Dial("tcp", target)
	if err != nil {
		_ = client.Close()
		return
	}
	closeBoth := func() { _, _ = client.Close(), server.Close() }
	context.AfterFunc(ctx, closeBoth)
	context.AfterFunc(era.ctx, closeBoth)
	forward := func(to, from net.Conn, drop *atomic.Bool) {
		for buffer := make([]byte, 32<<10); ; {
			n, err := from.Read(buffer)
			switch {
			case err != nil && drop.Load():
				return // the other end must not hear even of this
			case err != nil:
				closeBoth()
				return
			case drop.Load():
				p.dropped.Add(int64(n))
			default:
				_, _ = to.Write(buffer[:n])
			}
		}
	}
	go forward(server, client, &era.dropRequests)
	forward(client, server, &era.dropReplies)
}

func (p *Proxy) current() *era {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.era
}

// DropReplies lets the server hear its clients, who hear nothing back.
func (p *Proxy) DropReplies() { p.current().dropReplies.Store(true) }

// BlackHole forwards nothing either way, and keeps the sockets open.
func (p *Proxy) BlackHole() {
	p.current().dropRequests.Store(true)
	p.DropReplies()
}

// Dropped counts the bytes that were not forwarded.
func (p *Proxy) Dropped() int64 { return p.dropped.Load() }

// Cut closes the connections opened since the last Heal, and those that follow.
func (p *Proxy) Cut() { p.current().cut() }

// Heal lets new connections work. The old ones stay as they are.
func (p *Proxy) Heal() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.era = &era{}
	p.era.ctx, p.era.cut = context.WithCancel(context.Background())
}
