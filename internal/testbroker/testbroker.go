// Package testbroker gives tests real brokers that they start themselves, on
// loopback ports. It needs no TestMain.
package testbroker

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
)

// A Kind is a broker, named by its URL scheme.
type Kind string

// The brokers. NATS is embedded, Kafka is franz-go's kfake, and the others are
// the installed programs.
const (
	NATS     Kind = "nats"
	Kafka    Kind = "kafka"
	RabbitMQ Kind = "amqp"
	Redis    Kind = "redis"
)

const (
	// KafkaVariable holds the URL of a real cluster for [URL] to return.
	KafkaVariable = "POSTRIDER_TEST_KAFKA"
	// User is the account on every server that asks for one.
	User = "postrider"
	// Password is that account's password.
	Password = "pw-of-the-broker"
)

// ErrNotInstalled reports that this machine lacks a broker's program.
var ErrNotInstalled = errors.New("not installed")

// A Server is a throwaway broker that keeps its data and port across restarts.
type Server struct {
	kind       Kind
	dir        string
	port       int
	tlsPort    int    // 0 with no TLS
	advertised string // the address that Kafka gives to clients, if not its own
	limit      int
	stop       func()
	janitor    *exec.Cmd // kept so that its pipe stays open
}

// Start starts a broker outside a test. The caller closes it.
func Start(kind Kind) (*Server, error) { return start(kind, false) }

func start(kind Kind, secure bool) (_ *Server, err error) {
	s := &Server{kind: kind, limit: 1 << 20}
	if s.dir, err = testdb.ServerDir("postrider-" + string(kind) + "-"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	if s.port, err = testdb.FreePort(); err != nil {
		return nil, err
	}
	if secure {
		s.tlsPort = s.port
		if kind == RabbitMQ { // one boot serves both kinds of test
			s.tlsPort, err = testdb.FreePort()
		}
		if err = cmp.Or(err, writeCertificates(s.dir)); err != nil {
			return nil, err
		}
	}
	return s, s.Start()
}

var sharedRabbitMQ = sync.OnceValues(func() (*Server, error) {
	s, err := start(RabbitMQ, true)
	if err != nil {
		return nil, err
	}
	return s, s.removeAtExit()
})

// Get returns a running broker. RabbitMQ is slow to boot, so a test binary
// shares one: use names of your own on it, and do not stop it in parallel tests.
func Get(t testing.TB, kind Kind) *Server {
	t.Helper()
	return get(t, kind, false)
}

func get(t testing.TB, kind Kind, secure bool) (s *Server) {
	t.Helper()
	var err error
	if kind == RabbitMQ {
		if s, err = sharedRabbitMQ(); err == nil {
			err = s.Start()
		}
	} else if s, err = start(kind, secure); err == nil {
		t.Cleanup(s.Close)
	}
	if errors.Is(err, ErrNotInstalled) {
		testdb.Missing(t, err.Error())
	}
	require.NoError(t, err)
	return s
}

// URL returns the URL of a broker for a test that leaves it running.
func URL(t testing.TB, kind Kind) string {
	t.Helper()
	if given := os.Getenv(KafkaVariable); given != "" && kind == Kafka {
		return given
	}
	return Get(t, kind).URL()
}

// SecureURL returns the URL of a broker that demands
// TLS, a client certificate and a password.
func SecureURL(t testing.TB, kind Kind) *url.URL {
	t.Helper()
	s := get(t, kind, true)
	query := url.Values{"tls_ca": {s.path(caFile)}, "tls_cert": {s.path(certFile)}, "tls_key": {s.path(keyFile)}}
	return &url.URL{Scheme: string(kind), User: url.UserPassword(User, Password), Host: loopback(s.tlsPort), RawQuery: query.Encode()}
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

// Addr returns the broker's host and port.
func (s *Server) Addr() string { return loopback(s.port) }

// URL returns the URL that a transport takes.
func (s *Server) URL() string {
	if s.kind == RabbitMQ {
		return fmt.Sprintf("amqp://%s:%s@%s/", User, Password, s.Addr())
	}
	return string(s.kind) + "://" + s.Addr()
}

// Start starts the broker unless it is running, and waits until it answers.
func (s *Server) Start() (err error) {
	if s.stop == nil {
		s.stop, err = map[Kind]func() (func(), error){
			NATS: s.startNATS, Kafka: s.startKafka, RabbitMQ: s.startRabbitMQ, Redis: s.startRedis,
		}[s.kind]()
	}
	return err
}

// Stop stops the broker and keeps its data.
func (s *Server) Stop() {
	if s.stop != nil {
		s.stop()
		s.stop = nil
	}
}

// SetLimit restarts the broker if need be, so that it takes messages of up to
// the given size. The limit starts at 1 MiB. Redis has none.
func (s *Server) SetLimit(bytes int) error {
	if bytes != s.limit {
		s.Stop()
		s.limit = bytes
	}
	return s.Start()
}

// Proxy puts a proxy in front of the broker.
func (s *Server) Proxy(t testing.TB) *Proxy {
	t.Helper()
	proxy := NewProxy(t, s.URL())
	if s.kind == Kafka {
		s.Stop()
		s.advertised = proxy.listener.Addr().String()
		require.NoError(t, s.Start())
	}
	return proxy
}

// Close stops the broker and deletes its files.
func (s *Server) Close() {
	s.Stop()
	_ = os.RemoveAll(s.dir)
}
