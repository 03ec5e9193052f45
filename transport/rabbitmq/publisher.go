package rabbitmq

import (
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// maxPublishers keeps a connection well within the broker's limit on channels.
const maxPublishers = 1000

// A publisher is a channel in confirm mode, for one exchange.
type publisher struct {
	*amqp.Channel
	// closeCause waits for the channel to close, and says why it did.
	closeCause func() error
	// returned yields the ids returned since it was last read. Once it is closed, they are in last.
	returned chan map[string]bool
	last     map[string]bool
}

func (c *client) publisher(exchange string) (*publisher, error) {
	if p := c.publishers[exchange]; p != nil && !p.IsClosed() {
		return p, nil
	}
	channel, err := c.ensureExchange(exchange)
	if err != nil {
		return nil, err
	}
	closed := channel.NotifyClose(make(chan *amqp.Error, 1))
	p := &publisher{Channel: channel, returned: make(chan map[string]bool), closeCause: sync.OnceValue(func() error {
		if err := <-closed; err != nil {
			return err
		}
		return amqp.ErrClosed
	})}
	go p.collect(channel.NotifyReturn(make(chan amqp.Return)))
	if err := channel.Confirm(false); err != nil {
		return nil, err
	}
	c.publishers[exchange] = p
	return p, nil
}

// collect gathers returned messages. The broker returns a message before it
// confirms it, and returns has no buffer, so a confirm never overtakes its return.
func (p *publisher) collect(returns <-chan amqp.Return) {
	defer close(p.returned)
	for p.last = map[string]bool{}; ; {
		select {
		case p.returned <- p.last:
			p.last = map[string]bool{}
		case message, open := <-returns:
			if !open {
				return
			}
			p.last[message.MessageId] = true
		}
	}
}

func (p *publisher) takeReturned() map[string]bool {
	if ids, open := <-p.returned; open {
		return ids
	}
	return p.last
}

// encode also returns a bound on the size of the frame that carries the headers.
func encode(m *outbox.Message) (_ amqp.Publishing, headerBytes int) {
	headers := make(amqp.Table, 12+len(m.Headers))
	headerBytes = 64 + len(m.ID) + len(m.ContentType)
	wire.AMQP.Encode(m, func(name, value string) {
		headers[name] = value
		headerBytes += 6 + len(name) + len(value)
	})
	return amqp.Publishing{Headers: headers, MessageId: m.ID, ContentType: m.ContentType, DeliveryMode: amqp.Persistent, Body: m.Payload}, headerBytes
}
