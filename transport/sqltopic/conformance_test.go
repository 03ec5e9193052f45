package sqltopic_test

import (
	"testing"
	"time"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/sqltopic"
)

type server struct{ *testdb.Server }

func (s server) URL() string { return s.Server.URL("postgres") }

func TestConformance(t *testing.T) {
	own := server{testdb.OwnServer(t, "fsync=off")}
	transporttest.Run(t, transporttest.Transport{
		Server: func(*testing.T) transporttest.Server { return own },
		Sink:   func(url string) (outbox.Sink, error) { return sqltopic.NewSink(url) },
		Source: func(url, group string, topics []string) (outbox.Source, error) {
			return sqltopic.NewSource(url, sqltopic.SourceConfig{Group: group, Topics: topics, PollInterval: 20 * time.Millisecond})
		},
	})
}
