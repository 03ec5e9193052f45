// Package kafka is a sink and a source for Apache Kafka.
//
//	kafka://user:password@host:9092,host:9092?tls=true
//
// The sink keys each record by its stream and waits for all in-sync replicas.
// The source is a member of a consumer group, starts a new group at the oldest
// record, and commits an offset only after its sink has accepted the record.
// Both create the topics that are missing. docs/transports.md lists the URL's
// parameters.
package kafka

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
)

// cluster is what a URL says. A sink and a source take the same one.
type cluster struct {
	hosts                []string
	tls                  *tls.Config
	sasl                 []sasl.Mechanism
	create               bool
	partitions, replicas int // -1 leaves them to the broker
	batchBytes           int
	saramaHash           bool
}

func parseURL(url string) (*cluster, error) {
	u, err := broker.ParseURL(url, map[string]string{"kafka": "9092"})
	if err != nil {
		return nil, err
	}
	c := &cluster{
		hosts: u.Hosts, tls: u.TLS(false), create: u.Bool("create", true),
		partitions: u.Int("partitions", -1, 1, 100_000), replicas: u.Int("replicas", -1, 1, 100),
		batchBytes: u.Int("batch_bytes", 1_048_588, 1024, maxRecordBytes), // the most that a broker takes by default
		saramaHash: u.Choice("partitioner", "murmur2", "sarama") == "sarama",
	}
	user := u.User.Username()
	password, _ := u.User.Password()
	switch mechanism := u.Choice("sasl", "", "scram-sha-512", "scram-sha-256", "plain"); {
	case user == "" && password == "" && mechanism == "":
	case user == "" || password == "":
		u.Refuse("SASL needs both a user and a password in the URL")
	case mechanism == "plain":
		c.sasl = []sasl.Mechanism{plain.Auth{User: user, Pass: password}.AsMechanism()}
	case mechanism == "scram-sha-256":
		c.sasl = []sasl.Mechanism{scram.Auth{User: user, Pass: password}.AsSha256Mechanism()}
	default:
		c.sasl = []sasl.Mechanism{scram.Auth{User: user, Pass: password}.AsSha512Mechanism()}
	}
	if u.Path != "" {
		u.Refuse("the URL takes no path")
	}
	return c, u.Err()
}

func (c *cluster) connect(life context.Context, options ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(options,
		kgo.WithContext(life), kgo.SeedBrokers(c.hosts...), kgo.ClientID("postrider"), kgo.SASL(c.sasl...), kgo.DisableClientMetrics(),
		kgo.Dialer(func(_ context.Context, _, host string) (net.Conn, error) { return broker.Dial(life, host, c.tls) }),
		// Fail soon and with the cause. Our callers retry without limit.
		kgo.RequestRetries(2+len(c.hosts)), kgo.MetadataMinAge(250*time.Millisecond),
		kgo.RetryBackoffFn(func(failures int) time.Duration { return retry.Outage.Delay(failures, nil) }),
	)...)
}

var topicPattern = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)

func checkTopic(topic string) error {
	if !topicPattern.MatchString(topic) || topic == "." || topic == ".." {
		return fmt.Errorf("topic %q: Kafka allows 1 to 249 letters, digits, dots, hyphens and underscores", topic)
	}
	return nil
}

// ensureTopic returns nil if the topic exists or could be created. The error is
// a [topicError] if the cluster answered.
func (c *cluster) ensureTopic(ctx context.Context, client *kgo.Client, topic string) error {
	lookup := kmsg.NewPtrMetadataRequest()
	lookup.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	found, err := lookup.RequestWith(ctx, client)
	if err != nil {
		return explain(err)
	}
	for _, t := range found.Topics {
		err = kerr.ErrorForCode(t.ErrorCode)
	}
	if c.create && errors.Is(err, kerr.UnknownTopicOrPartition) {
		create := kmsg.NewPtrCreateTopicsRequest()
		create.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: topic, NumPartitions: int32(c.partitions), ReplicationFactor: int16(c.replicas)}}
		created, requestErr := create.RequestWith(ctx, client)
		if requestErr != nil {
			return requestErr
		}
		for _, t := range created.Topics {
			if err = kerr.ErrorForCode(t.ErrorCode); err == nil || errors.Is(err, kerr.TopicAlreadyExists) {
				return nil
			}
			err = fmt.Errorf("it is missing and cannot be created: %w", err)
		}
	}
	if err != nil {
		return &topicError{topic, err}
	}
	return nil
}

// topicError is the trouble of one topic on a cluster that works.
type topicError struct {
	topic string
	err   error
}

func (e *topicError) Error() string { return fmt.Sprintf("topic %q: %v", e.topic, e.err) }
func (e *topicError) Unwrap() error { return e.err }

// explain adds the likely cause to a bare hang-up, which is how a broker may refuse a client.
func explain(err error) error {
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("the broker hung up; check the URL's TLS settings, user and password: %w", err)
	}
	return err
}
