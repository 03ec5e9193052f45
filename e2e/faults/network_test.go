//go:build unix

package faults

import (
	"fmt"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/Shopify/toxiproxy/v2/toxics"
	"github.com/rs/zerolog"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
)

// A link is one client's way to one server, through Toxiproxy.
type link struct {
	*toxiproxy.Proxy
	t                 *testing.T
	url               string
	requests, replies *valve
}

func newLink(t *testing.T, name, serverURL string) *link {
	parsed, err := url.Parse(serverURL)
	require.NoError(t, err)
	api := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop()) // never listens
	l := &link{Proxy: toxiproxy.NewProxy(api, name, e2e.FreeAddress(t), parsed.Host), t: t}
	add := func(direction string) *valve {
		toxic, err := l.Toxics.AddToxicJson(strings.NewReader(fmt.Sprintf(`{"type": "valve", "stream": %q}`, direction)))
		require.NoError(t, err)
		return toxic.Toxic.(*valve)
	}
	parsed.Host = l.Listen
	l.url, l.requests, l.replies = parsed.String(), add("upstream"), add("downstream")
	l.reopen()
	t.Cleanup(l.Stop)
	return l
}

// reopen closes every connection, since one that lost bytes is beyond use, and takes new ones.
func (l *link) reopen() {
	l.Stop()
	l.requests.shut.Store(false)
	l.replies.shut.Store(false)
	require.NoError(l.t, l.Start())
}

func (l *link) delay(d time.Duration) {
	l.requests.delay.Store(int64(d))
	l.replies.delay.Store(int64(d))
}

// A valve is a toxic that stays in place and is adjusted. Adding or removing one
// of Toxiproxy's own waits for every connection to take its data, which a frozen
// process never does.
type valve struct {
	delay atomic.Int64
	shut  atomic.Bool
}

func init() { toxics.Register("valve", new(valve)) }

func (*valve) GetBufferSize() int { return 1024 }

func (v *valve) Pipe(stub *toxics.ToxicStub) {
	for chunk := range stub.Input {
		if !v.shut.Load() {
			time.Sleep(time.Until(chunk.Timestamp.Add(time.Duration(v.delay.Load()))))
			stub.Output <- chunk
		}
	}
	stub.Close()
}
