package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

const (
	// consumerName is every member's. Entries change hands by age, and Redis would keep each name for ever.
	consumerName = "postrider"
	// entriesPerCall bounds memory, because Redis cannot limit a reply in bytes.
	entriesPerCall = 50
	// A read that waits is never cut off, lest it take entries that nobody gets. So the wait is short.
	longestWait = 500 * time.Millisecond
	claimEvery  = time.Second
)

// SourceConfig holds the Group and the Topics, which are required, and a Logger.
type SourceConfig = broker.SourceConfig

// NewSource returns a member of a consumer group. It has a connection only while it delivers.
func NewSource(url string, config SourceConfig) (outbox.Source, error) {
	server, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("redis: %w", err)
	}
	return broker.NewSource("redis", config, broker.NotEmpty, server.consume)
}

// A member holds the entries that it has taken and not yet acknowledged.
type member struct {
	SourceConfig
	client     client
	life       context.Context
	claimAfter time.Duration
	claimedAt  time.Time

	messages []outbox.Message
	entries  []entry
	bytes    int
}

type entry struct{ topic, id string }

func (s *server) consume(ctx, life context.Context, config SourceConfig, sink outbox.Sink) error {
	m := &member{SourceConfig: config, client: s.connect(life, 10*time.Second), life: life, claimAfter: s.claimAfter}
	defer m.client.Close()
	for _, topic := range m.Topics {
		if err := m.client.XGroupCreateMkStream(life, topic, m.Group, "0").Err(); err != nil && !redis.HasErrorPrefix(err, "BUSYGROUP") {
			return fmt.Errorf("topic %q: %w", topic, err)
		}
	}
	// What is left goes to the next member at once. If this fails, it goes after claim_after.
	defer func() { _ = m.setIdle(365 * 24 * time.Hour) }()
	for ctx.Err() == nil {
		if err := m.take(); err != nil {
			return err
		}
		for len(m.messages) > 0 && ctx.Err() == nil {
			if err := m.deliverBatch(ctx, sink); err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *member) full() bool {
	return len(m.messages) >= broker.BatchSize || m.bytes >= broker.BatchBytes
}

// take gets about a batch: first what other members have abandoned, and then what is new.
func (m *member) take() error {
	m.messages, m.entries, m.bytes = nil, nil, 0
	if time.Since(m.claimedAt) >= claimEvery {
		for _, topic := range m.Topics {
			if err := m.claim(topic); err != nil || m.full() {
				return err
			}
		}
		m.claimedAt = time.Now()
	}
	unread := slices.Concat(m.Topics, slices.Repeat([]string{">"}, len(m.Topics)))
	for more := true; more && !m.full(); {
		args := &redis.XReadGroupArgs{Group: m.Group, Consumer: consumerName, Streams: unread, Count: entriesPerCall, Block: longestWait}
		if len(m.messages) > 0 {
			args.Block = -1
		}
		streams, err := m.client.XReadGroup(m.life, args).Result()
		if err != nil && !errors.Is(err, redis.Nil) {
			return err
		}
		more = false
		for _, stream := range streams {
			m.add(stream.Stream, stream.Messages)
			more = more || len(stream.Messages) == entriesPerCall
		}
	}
	return nil
}

func (m *member) claim(topic string) error {
	for start := "-"; start != "0-0" && !m.full(); {
		claimed, next, err := m.client.XAutoClaim(m.life, &redis.XAutoClaimArgs{
			Stream: topic, Group: m.Group, Consumer: consumerName, MinIdle: m.claimAfter, Start: start, Count: entriesPerCall,
		}).Result()
		if err != nil {
			return err
		}
		m.add(topic, claimed)
		start = next
	}
	return nil
}

func (m *member) add(topic string, entries []redis.XMessage) {
	for _, e := range entries {
		decoded := decode(topic, e.Values)
		m.messages, m.entries, m.bytes = append(m.messages, decoded), append(m.entries, entry{topic, e.ID}), m.bytes+len(decoded.Payload)
	}
}

func (m *member) deliverBatch(ctx context.Context, sink outbox.Sink) error {
	batch := broker.FirstBatch(m.messages)
	err := broker.Offer(ctx, sink, batch, m.claimAfter/3, func() error {
		_ = m.setIdle(0) // at worst they come twice
		return nil
	})
	if err != nil {
		return err
	}
	accepted := m.entries[:len(batch)]
	m.messages, m.entries = m.messages[len(batch):], m.entries[len(batch):]
	if err := m.tell(accepted, func(topic string, ids []any) []any { return append([]any{"XACK", topic, m.Group}, ids...) }); err != nil {
		return err
	}
	return m.setIdle(0) // the rest have aged meanwhile
}

// setIdle sets how long the member's entries count as having been left alone.
func (m *member) setIdle(idle time.Duration) error {
	return m.tell(m.entries, func(topic string, ids []any) []any {
		return slices.Concat([]any{"XCLAIM", topic, m.Group, consumerName, 0}, ids, []any{"IDLE", idle.Milliseconds(), "JUSTID"})
	})
}

// tell sends a command for each topic of entries.
func (m *member) tell(entries []entry, command func(topic string, ids []any) []any) (err error) {
	byTopic := map[string][]any{}
	for _, e := range entries {
		byTopic[e.topic] = append(byTopic[e.topic], e.id)
	}
	for topic, ids := range byTopic {
		err = cmp.Or(err, m.client.Do(m.life, command(topic, ids)...).Err())
	}
	return err
}

// decode passes on an entry that is not Watermill's with no id, so that it becomes a dead letter.
func decode(topic string, fields map[string]any) outbox.Message {
	m, err := redisstream.DefaultMarshallerUnmarshaller{}.Unmarshal(fields)
	if err != nil {
		m = message.NewMessage("", nil)
		for name, value := range fields {
			if name == "payload" {
				m.Payload = fmt.Append(nil, value)
			} else {
				m.Metadata["field_"+name] = fmt.Sprint(value)
			}
		}
	}
	return watermill.Decode(topic, m)
}
