// Package redis is a sink and a source for Redis Streams, on Redis 7 or later.
//
//	redis://user:password@host:6379/0, or rediss:// for TLS
//
// A topic is a stream, which is never trimmed, and whose entries are laid out as
// watermill-redisstream's are. An entry is as durable as the server makes it: use
// "appendonly yes" and "appendfsync always". The source is a member of a consumer
// group, which starts at the oldest entry. After a crash, newer entries overtake
// pending ones, and a gated consumer restores the order. docs/transports.md lists
// the URL's parameters.
package redis

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/postrider/postrider/internal/broker"
)

// server is what a URL says. A sink and a source take the same one.
type server struct {
	options    redis.Options
	tls        *tls.Config
	claimAfter time.Duration
}

func parseURL(url string) (*server, error) {
	u, err := broker.ParseURL(url, map[string]string{"redis": "6379", "rediss": "6379"})
	if err != nil {
		return nil, err
	}
	database, err := strconv.ParseUint(cmp.Or(u.Path, "0"), 10, 31)
	if err != nil || len(u.Hosts) > 1 {
		u.Refuse("the URL takes one host, and then only the number of a database")
	}
	password, _ := u.User.Password()
	s := &server{
		options: redis.Options{
			Addr: u.Hosts[0], DB: int(database), Username: u.User.Username(), Password: password,
			Protocol: 2, MaxRetries: -1, DialerRetries: 1, // the relay and the source do the retrying, and know when to stop
			ReadTimeout: -1, WriteTimeout: -1,
		},
		tls: u.TLS(u.Scheme == "rediss"), claimAfter: cmp.Or(u.Duration("claim_after"), 15*time.Second),
	}
	return s, u.Err()
}

type client struct{ *redis.Client }

func (c client) Close() { _ = c.Client.Close() }

// connect returns a client whose calls fail when life ends or, if silence is
// set, when the server has sent nothing for that long.
func (s *server) connect(life context.Context, silence time.Duration) client {
	options := s.options
	options.Dialer = func(_ context.Context, _, address string) (net.Conn, error) {
		conn, err := broker.Dial(life, address, s.tls)
		if err == nil && silence > 0 {
			conn = patientConn{conn, silence}
		}
		return conn, err
	}
	return client{redis.NewClient(&options)}
}

// A patientConn limits each read and write. With a limit on a whole call, a reply
// too large for a slow link would fail every time.
type patientConn struct {
	net.Conn
	silence time.Duration
}

func (c patientConn) Read(p []byte) (int, error) {
	_ = c.SetReadDeadline(time.Now().Add(c.silence)) // fails only once closed, as the read then does
	return c.Conn.Read(p)
}

func (c patientConn) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(c.silence))
	return c.Conn.Write(p)
}
