// Package rabbitmq is a sink and a source for RabbitMQ, over AMQP 0-9-1.
//
//	amqps://user:password@host:5671,host:5671/vhost
//
// A topic is a durable fanout exchange, and a group is a quorum queue bound to
// its topics; both are created if missing. The sink publishes persistent messages
// and waits for confirms. A message that no queue takes is not counted as sent,
// so the first group misses nothing; a later one starts when its queue is bound.
// docs/transports.md lists the URL's parameters.
package rabbitmq

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/postrider/postrider/internal/broker"
)

// defaultExchange is RabbitMQ's name for the nameless exchange, which routes to
// the queue that the routing key names.
const defaultExchange = "amq.default"

// cluster is what a URL says. A sink and a source take the same one.
type cluster struct {
	hosts            []string
	tls              *tls.Config
	sasl             amqp.Authentication
	vhost            string
	create           bool
	exchange         string // "" for one exchange a topic
	queue, queueType string
}

func parseURL(url string) (*cluster, error) {
	u, err := broker.ParseURL(url, map[string]string{"amqp": "5672", "amqps": "5671"})
	if err != nil {
		return nil, err
	}
	c := &cluster{
		hosts: u.Hosts, tls: u.TLS(u.Scheme == "amqps"), vhost: cmp.Or(u.Path, "/"), create: u.Bool("create", true),
		exchange: u.Text("exchange"), queue: u.Text("queue"), queueType: u.Choice("queue_type", amqp.QueueTypeQuorum, amqp.QueueTypeClassic),
	}
	password, _ := u.User.Password()
	switch {
	case u.Choice("sasl", "plain", "external") == "external":
		c.sasl = &amqp.ExternalAuth{}
	case u.User == nil:
		c.sasl = &amqp.PlainAuth{Username: "guest", Password: "guest"} // as the AMQP URI format specifies
	default:
		c.sasl = &amqp.PlainAuth{Username: u.User.Username(), Password: password}
	}
	if max(len(c.vhost), len(c.exchange), len(c.queue)) > 255 {
		u.Refuse("the URL's virtual host, exchange and queue may have up to 255 bytes")
	}
	return c, u.Err()
}

// checkTopic refuses line breaks because the broker strips them from an exchange's name.
func checkTopic(topic string) error {
	if topic == "" || len(topic) > 255 || strings.ContainsAny(topic, "\r\n") {
		return fmt.Errorf("topic %q: RabbitMQ allows 1 to 255 bytes, with no line break", topic)
	}
	return nil
}

// address returns where a topic's messages are published.
func (c *cluster) address(topic string) (exchange, routingKey string) {
	switch c.exchange {
	case "":
		return topic, ""
	case defaultExchange:
		return "", topic
	}
	return c.exchange, topic
}

type client struct {
	conn    *amqp.Connection
	socket  *socket
	cluster *cluster
	// publishers has a channel for each exchange, because one refusal closes a whole channel.
	publishers map[string]*publisher
}

// connect tries each host once, starting at any.
func (c *cluster) connect(life context.Context) (client *client, err error) {
	for _, i := range rand.Perm(len(c.hosts)) {
		if client, err = c.connectTo(life, c.hosts[i]); err == nil {
			break
		}
	}
	return client, err
}

func (c *cluster) connectTo(life context.Context, host string) (*client, error) {
	raw, err := broker.Dial(life, host, c.tls)
	if err != nil {
		return nil, err
	}
	_ = raw.SetDeadline(time.Now().Add(10 * time.Second)) // the library clears it after the handshake
	socket, sasl := newSocket(raw), c.sasl
	if plain, ok := sasl.(*amqp.PlainAuth); ok {
		sasl = new(*plain) // the library may wipe the password after use
	}
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName("postrider")
	conn, err := amqp.Open(socket, amqp.Config{
		SASL: []amqp.Authentication{sasl}, Vhost: c.vhost, Locale: "en_US", Properties: properties,
		Heartbeat: 5 * time.Second, FrameSize: 128 << 10,
	})
	if err != nil {
		_ = raw.Close()
		return nil, cmp.Or(life.Err(), err)
	}
	return &client{conn: conn, socket: socket, cluster: c, publishers: map[string]*publisher{}}, nil
}

func (c *client) Close() { _ = c.conn.CloseDeadline(time.Now().Add(2 * time.Second)) }

// ensure returns a channel on which something is known to exist. It looks before
// it creates, which needs fewer permissions and suits whatever settings it finds.
func (c *client) ensure(look, create func(*amqp.Channel) error) (*amqp.Channel, error) {
	try := func(step func(*amqp.Channel) error) (*amqp.Channel, error) {
		channel, err := c.conn.Channel()
		if err != nil {
			return nil, err
		}
		return channel, step(channel)
	}
	channel, err := try(look)
	if refusal, ok := errors.AsType[*amqp.Error](err); ok && refusal.Code == amqp.NotFound && c.cluster.create {
		return try(create)
	}
	return channel, err
}

func (c *client) ensureExchange(name string) (*amqp.Channel, error) {
	if name == "" {
		return c.conn.Channel()
	}
	kind := amqp.ExchangeFanout
	if c.cluster.exchange != "" {
		kind = amqp.ExchangeTopic
	}
	return c.ensure(
		func(ch *amqp.Channel) error {
			return ch.ExchangeDeclarePassive(name, kind, true, false, false, false, nil)
		},
		func(ch *amqp.Channel) error { return ch.ExchangeDeclare(name, kind, true, false, false, false, nil) },
	)
}
