package testbroker

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/twmb/franz-go/pkg/kfake"
)

func (s *Server) startNATS() (stop func(), err error) {
	options := &server.Options{
		Host: "127.0.0.1", Port: s.port, JetStream: true, StoreDir: s.dir, MaxPayload: int32(s.limit), NoLog: true, NoSigs: true,
	}
	if s.tlsPort != 0 {
		options.Username, options.Password, options.TLSVerify, options.TLSTimeout = User, Password, true, 30
		if options.TLSConfig, err = s.serverTLS(); err != nil {
			return nil, err
		}
	}
	broker, err := server.NewServer(options)
	if err != nil {
		return nil, err
	}
	broker.Start()
	if !broker.ReadyForConnections(time.Minute) {
		broker.Shutdown()
		return nil, errors.New("NATS did not start")
	}
	return func() {
		broker.Shutdown()
		broker.WaitForShutdown()
	}, nil
}

func (s *Server) startKafka() (stop func(), err error) {
	options := []kfake.Opt{
		kfake.Ports(s.port), kfake.DataDir(s.path("data")), kfake.DefaultNumPartitions(4),
		kfake.BrokerConfigs(map[string]string{"message.max.bytes": strconv.Itoa(s.limit)}),
	}
	if s.advertised != "" {
		options = append(options, kfake.ListenFn(func(network, address string) (net.Listener, error) {
			listener, err := net.Listen(network, address)
			return aliased{listener, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(s.advertised))}, err
		}))
	}
	if s.tlsPort != 0 {
		config, err := s.serverTLS()
		if err != nil {
			return nil, err
		}
		options = append(options, kfake.TLS(config), kfake.EnableSASL())
		for _, mechanism := range []string{"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"} {
			options = append(options, kfake.Superuser(mechanism, User, Password))
		}
	}
	cluster, err := kfake.NewCluster(options...)
	if err != nil {
		return nil, err
	}
	return cluster.Close, nil
}

// aliased makes kfake, which advertises its listener's address, advertise another.
type aliased struct {
	net.Listener
	alias net.Addr
}

func (l aliased) Addr() net.Addr { return l.alias }
